// A token's sum. Eight terms are in flight at once.
#pragma once

#include "algorithms/low_latency/terms.cuh"

namespace tokenferry::low_latency {

inline constexpr uint32_t kTermsInFlight = 8;

template <int kWords, bool kPartialSums>
struct TokenSum : cuda::RunningSum<cuda::Format<kBf16>, kWords> {
  /// `load(row)` gives this lane's words of a row.
  template <class Load>
  TF_DEVICE void add_biases(const Call& call, uint32_t token, Load load) {
    TF_ROLLED
    for (uint32_t bias = 0; bias < call.low_latency.combine.biases; ++bias) {
      const Matrix& rows = call.combine.bias[call.combine.bias[0].data == nullptr ? 1 : bias];
      this->add(load(rows.row(token)), 1.0F);
    }
  }

  /// Rounding a lone, unweighted row changes nothing, so with partial sums every term is in a group.
  TF_DEVICE void add_term(const cuda::Words<kWords>& words, const ListedTerm& term) {
    if constexpr (kPartialSums) {
      this->add_to_group(words, term.weight);
      if (term.ends_group != 0) this->end_group();
    } else {
      this->add(words, term.weight);
    }
  }
};

/// Calls `add(batch)` with a token's terms, eight at a time.
template <class Add>
TF_DEVICE void for_batches(const Terms& terms, uint32_t entry, Add add) {
  const ListedTerm* batch = terms.of(entry);
  TF_ROLLED
  do {
    add(batch);
  } while ((batch += kTermsInFlight) != terms.of(entry + 1));
}

/// A thread sums `kVectors` of a token, `kGap` apart, from the block's TermSources. It leaves out those from
/// `end` on.
template <bool kPartialSums, uint32_t kVectors, uint32_t kGap, Hint kHint>
TF_DEVICE void sum_vectors(const Call& call, const Terms& terms, uint32_t entry, uint32_t vector,
                           uint32_t end) {
  using Share = cuda::Words<4 * kVectors>;
  const LowLatency& args = call.low_latency;
  const auto load = [&](const std::byte* row, bool wanted = true) {
    Share share{};
    for (uint32_t part = 0; part < kVectors; ++part) {
      const Vector loaded = ptx::load_if<kHint>(wanted & (vector + part * kGap < end),
                                                reinterpret_cast<const Vector*>(row) + vector + part * kGap);
      for (uint32_t i = 0; i < 4; ++i) share.word[4 * part + i] = loaded.word[i];
    }
    return share;
  };
  const uint32_t token = terms.token_of(entry);
  TokenSum<4 * kVectors, kPartialSums> sum;
  sum.add_biases(call, token, load);
  for_batches(terms, entry, [&](const ListedTerm* batch) {
    Share loaded[kTermsInFlight];
    for (uint32_t i = 0; i < kTermsInFlight; ++i) {
      const TermSource source = state().sources[batch[i].rank];
      loaded[i] = load(advanced(source.first, batch[i].index, source.step), batch[i].present());
    }
    // The weights are loaded only now, which saves registers.
    asm volatile("" ::: "memory");
    for (uint32_t i = 0; i < kTermsInFlight; ++i) sum.add_term(loaded[i], batch[i]);
  });
  const Share rounded = sum.rounded();
  for (uint32_t part = 0; part < kVectors; ++part) {
    const uint32_t* words = rounded.word + 4 * part;
    ptx::store_if<kHint>(vector + part * kGap < end,
                         reinterpret_cast<Vector*>(args.combine.out.row(token)) + vector + part * kGap,
                         {{words[0], words[1], words[2], words[3]}});
  }
}

/// A block's warps take the spans of its own tokens, and then its share of the others'.
template <bool kPartialSums, uint32_t kVectors, Hint kHint>
TF_DEVICE void sum_spans(const Call& call, const Terms& terms) {
  const Extent& spans = call.low_latency.combine.spans;
  const uint32_t own = terms.own_tokens * spans.size;
  TF_ROLLED
  for (uint32_t turn = ptx::settled(thread()) / 32;; turn += kWarps) {
    const uint32_t task = turn < own ? turn : own + (turn - own) * blocks() + block();
    if (spans.quotient(task) >= terms.entries()) return;
    sum_vectors<kPartialSums, kVectors, 32, kHint>(call, terms, spans.quotient(task),
                                                   32 * kVectors * spans.remainder(task) + lane(),
                                                   call.low_latency.vectors);
  }
}

template <bool kPartialSums>
TF_DEVICE void sum_rows(const Call& call, const Terms& terms) {
  if (call.low_latency.streams == 0) {
    sum_spans<kPartialSums, 1, Hint::kNone>(call, terms);
  } else if (call.low_latency.combine.span_vectors == 32) {
    sum_spans<kPartialSums, 1, Hint::kStreams>(call, terms);
  } else {
    sum_spans<kPartialSums, 2, Hint::kStreams>(call, terms);
  }
}

}  // namespace tokenferry::low_latency
