// Scaled E4M3, as FP8 activations and gradients use it: amax maps to 448.
#pragma once

#include "format/scalar.h"

namespace minite {

// byte = encode_e4m3(value * fp8_encode_scale(amax)).
MINITE_INLINE float fp8_encode_scale(float amax) {
  return amax == 0.0F ? 1.0F : fminf(kE4M3Max / amax, kFloatMax);
}

// value = decode_e4m3(byte) * fp8_multiplier(amax).
MINITE_INLINE float fp8_multiplier(float amax) { return amax == 0.0F ? 1.0F : amax / kE4M3Max; }

}  // namespace minite
