#include "runtime/arena.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <span>

namespace tokenferry {
namespace {

constexpr std::int64_t kLimit = 8 << 20;

std::shared_ptr<Arena> make_arena() {
  return std::make_shared<Arena>(make_cpu_backend({})->reserve(kLimit), 0, kLimit, nullptr);
}

TEST(Arena, BlocksNeverOverlapAndMergeWhenDropped) {
  struct Block {
    std::shared_ptr<void> owner;
    std::span<std::uint8_t> bytes;
    std::uint8_t mark = 0;
  };
  const auto arena = make_arena();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  std::vector<Block> blocks(32);
  for (int step = 0; step < 500; ++step) {
    Block& block = blocks[random() % blocks.size()];
    ASSERT_EQ(std::ranges::count(block.bytes, block.mark), std::ssize(block.bytes));
    const std::size_t size = 1 + random() % 50'000;
    block.owner = arena->try_allocate(static_cast<std::int64_t>(size));
    ASSERT_TRUE(block.owner);
    block.bytes = {static_cast<std::uint8_t*>(block.owner.get()), size};
    block.mark = static_cast<std::uint8_t>(step);
    std::ranges::fill(block.bytes, block.mark);
  }
  EXPECT_FALSE(arena->try_allocate(kLimit));
  blocks.clear();
  EXPECT_TRUE(arena->try_allocate(kLimit));
}

TEST(Arena, QuarantinedMemoryIsNotHandedOutAgain) {
  const auto arena = make_arena();
  auto block = arena->try_allocate(kLimit);
  ASSERT_TRUE(block);
  arena->quarantine();
  block.reset();
  EXPECT_FALSE(arena->try_allocate(1));
  EXPECT_TRUE(arena->allocate(1));
}

}  // namespace
}  // namespace tokenferry
