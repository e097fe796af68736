// Scaled E4M3, as FP8 weights, activations and gradients use it: amax maps to 448.
#pragma once

#include "format/scalar.h"

namespace minite {

// byte = encode_e4m3(value * fp8_encode_scale(amax)).
MINITE_INLINE float fp8_encode_scale(float amax) {
  return amax == 0.0F ? 1.0F : fminf(kE4M3Max / amax, kFloatMax);
}

// value = decode_e4m3(byte) * fp8_multiplier(amax).
MINITE_INLINE float fp8_multiplier(float amax) { return amax == 0.0F ? 1.0F : amax / kE4M3Max; }

// For a row of activations whose own amax is `own`. A row of zeros gets 0, so that the largest
// multiplier of a batch stands for the batch's amax.
MINITE_INLINE float fp8_row_multiplier(float amax, float own) {
  return own == 0.0F ? 0.0F : fp8_multiplier(amax);
}

}  // namespace minite
