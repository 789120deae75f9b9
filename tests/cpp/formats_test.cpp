// The branch-free conversions against the definition of each format.
#include "backend/cpu/formats.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace tokenferry::cpu {
namespace {

float decode(int bits, int mantissa_bits, int bias) {
  const int exponent = bits >> mantissa_bits;
  const int mantissa = (bits & ((1 << mantissa_bits) - 1)) + (exponent == 0 ? 0 : 1 << mantissa_bits);
  return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
}

/// Each value maps to itself, and each tie and its neighbours go the right way.
template <class Narrow>
void check_rounding(Narrow narrow, int mantissa_bits, int bias, int largest, int sign) {
  for (int bits = 0; bits < largest; ++bits) {
    const float low = decode(bits, mantissa_bits, bias);
    const float tie = low + (decode(bits + 1, mantissa_bits, bias) - low) / 2;
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(-low), bits | sign);
    ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(narrow(tie), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(tie, INFINITY)), bits + 1);
  }
}

TEST(Formats, Bf16) {
  check_rounding(Bf16::narrow, 7, 127, 0x7F7F, 0x8000);
  EXPECT_TRUE(std::isnan(Bf16::widen(Bf16::narrow(float_of(0x7F800001U)))));
}

TEST(Formats, Fp16) {
  check_rounding(Fp16::narrow, 10, 15, 0x7BFF, 0x8000);
  for (int bits = 0; bits < 0x7C00; ++bits) ASSERT_EQ(Fp16::widen(bits | 0x8000), -decode(bits, 10, 15));
  EXPECT_EQ(Fp16::widen(Fp16::narrow(65520.0F)), INFINITY);
  EXPECT_TRUE(std::isnan(Fp16::widen(Fp16::narrow(NAN))));
}

TEST(Formats, E4m3) {
  check_rounding(narrow_to_e4m3, 3, 7, 0x7E, 0x80);
  EXPECT_EQ(narrow_to_e4m3(-1e9F), 0xFE);
  EXPECT_EQ(narrow_to_e4m3(NAN), 0x7F);
}

}  // namespace
}  // namespace tokenferry::cpu
