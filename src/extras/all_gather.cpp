#include "extras/all_gather.hpp"

#include <cstring>

#include "kernels/extras/gather.hpp"

namespace tokenferry {

struct Gathers {
  Tensor block;
  std::vector<const std::byte*> blocks;  // Of every rank that was not masked.
  std::int64_t most_gathers = 0;
  // The session.
  bool open = false;
  std::int64_t cursor = 0;
  std::int64_t gathers = 0;
};

namespace gathers {
namespace {

enum Word : std::uint8_t { kSessionBytes, kSessionGathers, kBlock };

Gathers& configured(const Checker& check, const Membership& member) {
  if (!member.gathers) check.fail("no agrs_set_config has succeeded on this buffer");
  return *member.gathers;
}

Gathers& in_session(const Checker& check, const Membership& member) {
  Gathers& state = configured(check, member);
  check.require(state.open, "no session is open; call create_agrs_session or use agrs_new_session");
  return state;
}

/// Returns each result's place, and then the end of the last.
std::vector<std::int64_t> lay_out(const Checker& check, const Gathers& state,
                                  std::span<const std::int64_t> sizes) {
  std::vector<std::int64_t> places{state.cursor};
  for (const std::int64_t bytes : sizes) {
    check.range("the size of a tensor in bytes", bytes, 0, kMostBytes);
    const std::int64_t end = places.back() + bytes * std::ssize(state.blocks);
    check.require(bytes == 0 || end <= state.block.shape[0], "the session would need ", end,
                  " bytes but num_max_session_bytes is ", state.block.shape[0]);
    places.push_back(std::min(protocol::round_up<std::int64_t>(end, 32), state.block.shape[0]));
  }
  return places;
}

void write_fingerprint(protocol::Fingerprint& agreed, std::span<const std::int64_t> sizes,
                       std::int64_t cursor) {
  constexpr std::int64_t kWord = std::int64_t{1} << 31;
  std::int64_t total = 0;
  std::int64_t checksum = 0;
  for (const std::int64_t bytes : sizes) {
    total += bytes;
    checksum = (checksum * 1'000'003 + bytes) % (kWord - 1);
  }
  const auto word = [](std::int64_t value) { return static_cast<std::int32_t>(value); };
  const protocol::GatherFingerprint words{protocol::kAllGather,
                                          word(std::ssize(sizes)),
                                          {word(total / kWord), word(total % kWord)},
                                          word(checksum),
                                          {word(cursor / kWord), word(cursor % kWord)}};
  std::memcpy(&agreed, &words, sizeof(words));
}

}  // namespace

Tensor configure(Engine& engine, std::int64_t session_bytes, std::int64_t session_gathers,
                 std::int64_t budget, Stream stream) {
  Engine::Turn turn(engine, "agrs_set_config", stream);
  Membership& member = turn.member();
  turn.check.require(!engine.net_context, "the group spans ", engine.nodes.count(),
                     " nodes; all-gathers need all ranks on one");
  turn.check.require(!member.gathers || !member.gathers->open, "a session is open");
  turn.check.require(session_bytes >= 1 && session_bytes <= std::min(budget, kMostBytes),
                     "num_max_session_bytes is ", session_bytes, "; it must be between 1 and num_bytes, ",
                     budget);
  turn.check.require(session_gathers >= 1, "num_max_all_gathers_per_session is ", session_gathers,
                     "; it must be at least 1");
  const auto state = std::make_shared<Gathers>();
  state->block = turn.shared_block(session_bytes);
  state->most_gathers = session_gathers;
  const Note own{session_bytes, session_gathers, engine.offset_of(state->block)};
  const Notes notes = turn.meet(protocol::kGatherSetup, own, [&] {
    member.gathers.reset();  // A peer may have freed its old block.
  });
  turn.require_agreement(notes, {"num_max_session_bytes", "num_max_all_gathers_per_session"});
  for (int rank = 0; rank < engine.ranks; ++rank) {
    const std::optional<Note>& note = notes[rank];
    state->blocks.push_back(note ? member.peers->base(rank) + (*note)[kBlock] : nullptr);
  }
  member.gathers = state;
  return state->block;
}

void open_session(Engine& engine) {
  const Engine::PointToPointTurn turn(engine, "create_agrs_session");
  Gathers& state = configured(turn.check, turn.member());
  turn.check.require(!state.open, "a session is already open; they do not nest");
  state.open = true;
  state.cursor = state.gathers = 0;
}

void close_session(Engine& engine) {
  const Engine::PointToPointTurn turn(engine, "destroy_agrs_session");
  in_session(turn.check, turn.member()).open = false;
}

std::vector<std::int64_t> next_places(Engine& engine, std::span<const std::int64_t> sizes) {
  const Engine::PointToPointTurn turn(engine, "agrs_get_inplace_tensor");
  std::vector<std::int64_t> places = lay_out(turn.check, in_session(turn.check, turn.member()), sizes);
  places.pop_back();
  return places;
}

std::vector<std::int64_t> all_gather(Engine& engine, std::span<const Tensor> tensors, Stream stream) {
  Engine::Turn turn(engine, "all_gather", stream);
  const Checker& check = turn.check;
  Gathers& state = in_session(check, turn.member());
  check.require(state.gathers < state.most_gathers, "this is gather ", state.gathers + 1,
                " of the session but num_max_all_gathers_per_session is ", state.most_gathers);
  std::vector<std::int64_t> sizes;
  for (const Tensor& tensor : tensors) {
    check.device("t", tensor);
    check.dense("t", tensor);
    sizes.push_back(tensor.span_bytes());
  }
  std::vector<std::int64_t> places = lay_out(check, state, sizes);
  auto* block = state.block.as<std::byte>();
  const auto offset = [&](std::size_t index, int rank) { return places[index] + rank * sizes[index]; };
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const std::int64_t begin = engine.offset_of(tensors[index]) - engine.offset_of(state.block);
    check.require(sizes[index] == 0 || begin == offset(index, engine.rank) || begin >= places.back() ||
                      begin + sizes[index] <= places.front(),
                  "tensor ", index, " lies where the results go; gather in-place tensors next, and in order");
  }

  Backend& backend = *turn.member().backend;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    std::byte* own = block + offset(index, engine.rank);
    if (tensors[index].data != own) backend.copy_without_sms(own, tensors[index].data, sizes[index], stream);
  }
  protocol::Call call = turn.new_call(protocol::kAllGather);
  write_fingerprint(call.header.fingerprint, sizes, state.cursor);
  turn.run_around(call, [&] {
    // Each rank starts with another peer, so that no link carries all the copies at once.
    for (int step = 1; step < engine.ranks; ++step) {
      const int peer = (engine.rank + step) % engine.ranks;
      for (std::size_t index = 0; state.blocks[peer] != nullptr && index < tensors.size(); ++index)
        backend.copy_without_sms(block + offset(index, peer), state.blocks[peer] + offset(index, peer),
                                 sizes[index], stream);
    }
  });
  state.cursor = places.back();
  ++state.gathers;
  places.pop_back();
  return places;
}

}  // namespace gathers
}  // namespace tokenferry
