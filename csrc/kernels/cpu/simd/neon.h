// The primitives of simd/portable.h for NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "kernels/cpu/simd/target.h"

MINITE_SIMD_BEGIN

inline constexpr int kRegisters = 32;

MINITE_SIMD Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

MINITE_SIMD Words even(Words a, Words b) { return vuzp1q_u32(a, b); }
MINITE_SIMD Words odd(Words a, Words b) { return vuzp2q_u32(a, b); }

MINITE_SIMD uint16x4_t load_four_bytes(const void* source) {
  return vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(source))));
}

MINITE_SIMD Words widen_u8(const void* source) { return vmovl_u16(load_four_bytes(source)); }
MINITE_SIMD Words widen_u16(const void* source) { return vmovl_u16(read<uint16x4_t>(source)); }

MINITE_SIMD void narrow_u8(void* target, Words values) {
  const uint16x4_t halves = vmovn_u32(values);
  write(target, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0));
}

MINITE_SIMD void narrow_u16(void* target, Words values) { write(target, vmovn_u32(values)); }

MINITE_SIMD Floats load_e4m3_over_256(const uint8_t* source) {
  const uint16x4_t halves = vshl_n_u16(load_four_bytes(source), 7);
  const uint16x4_t signs =
      vand_u16(halves, vdup_n_u16(0x4000));  // adding one carries it to the top
  return vcvt_f32_f16(vreinterpret_f16_u16(vadd_u16(halves, signs)));
}

MINITE_SIMD Bytes look_up(const uint8_t* table, Bytes indices) {
  return vqtbl1q_u8(vld1q_u8(table), indices);
}

MINITE_SIMD Ints dot_bytes(const Bytes (&lanes)[4], const int8_t* x) {
  const int8x16_t sixteen = vld1q_s8(x);
  int32x4_t sum = vdotq_laneq_s32(vdupq_n_s32(0), vreinterpretq_s8_u8(lanes[0]), sixteen, 0);
  sum = vdotq_laneq_s32(sum, vreinterpretq_s8_u8(lanes[1]), sixteen, 1);
  sum = vdotq_laneq_s32(sum, vreinterpretq_s8_u8(lanes[2]), sixteen, 2);
  return vdotq_laneq_s32(sum, vreinterpretq_s8_u8(lanes[3]), sixteen, 3);
}

MINITE_SIMD_END
