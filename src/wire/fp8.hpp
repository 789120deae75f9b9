// The scale arithmetic of the BF16 to E4M3 cast.
#pragma once

#include <cstring>

#include "tokenferry/transfer.hpp"
#include "wire/portable.hpp"

namespace tokenferry::protocol {

inline constexpr int kCastGroup = 128;
/// The most channels that a machine casts at a time.
inline constexpr int kCastChunk = 2048;

template <class To, class From>
TF_SHARED To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}

TF_SHARED int channels_per_scale(Cast cast) { return cast == Cast::kFp8Ue8m0 ? 4 * kCastGroup : kCastGroup; }

struct GroupScale {
  float multiplier;
  uint32_t stored;  // The bits of a float32 scale.

  TF_SHARED static GroupScale of(float largest, Cast cast) {
    constexpr float kE4m3Max = 448.0F;
    largest = greater(largest, 1e-4F);
    const auto bits = same_bits<uint32_t>(largest * (1.0F / kE4m3Max));
    if (cast == Cast::kFp8) return {kE4m3Max / largest, bits};
    // The bound keeps the multiplier a normal number when the input is infinite.
    const uint32_t exponent = lesser((bits + 0x7FFFFFU) >> 23U, 253U);
    return {same_bits<float>((254U - exponent) << 23U), exponent << 23U};
  }

  /// Writes this scale as the `group`th of a chunk.
  TF_SHARED void store(uint32_t* scales, int group, Cast cast) const {
    if (cast == Cast::kFp8Ue8m0) {
      reinterpret_cast<std::uint8_t*>(scales)[group] = static_cast<std::uint8_t>(stored >> 23U);
    } else {
      scales[group] = stored;
    }
  }
};

}  // namespace tokenferry::protocol
