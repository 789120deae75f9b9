#include "net/cards.hpp"

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "base/system_file.hpp"

namespace tokenferry::net {
namespace {

// The most that a known machine has for one GPU.
constexpr std::size_t kMostCards = 4;

std::vector<std::string> nearest(const std::vector<Card>& cards, const std::string& gpu,
                                 const Distance& distance) {
  std::vector<std::pair<double, double>> distances;
  distances.reserve(cards.size());
  for (const Card& card : cards) distances.push_back(distance(gpu, card.bus_id));
  const std::pair least = std::ranges::min(distances);
  std::vector<std::string> names;
  for (std::size_t card = 0; card < cards.size(); ++card) {
    if (distances[card] == least) names.push_back(cards[card].name);
  }
  return names;
}

}  // namespace

Card Card::from_sysfs(const std::string& name) {
  const std::size_t colon = name.find(':');
  const auto folder = std::filesystem::path("/sys/class/infiniband") / name.substr(0, colon);
  const auto port = folder / "ports" / name.substr(colon + 1);
  std::error_code missing;
  Card card{name, std::filesystem::read_symlink(folder / "device", missing).filename()};
  std::string layer;
  open_system_file(port / "link_layer") >> layer;
  card.infiniband = layer == "InfiniBand";
  open_system_file(port / "rate") >> card.gigabits;
  return card;
}

std::vector<std::string> choose_cards(std::vector<Card> cards, const Site& site, const Distance& distance) {
  // The others serve storage or management, often on a network of their own.
  const auto kind = [](const Card& card) { return std::pair(card.infiniband, card.gigabits); };
  const std::pair best = kind(std::ranges::max(cards, {}, kind));
  std::erase_if(cards, [&](const Card& card) { return kind(card) != best; });
  std::ranges::sort(cards, {}, [](const Card& card) { return std::tie(card.bus_id, card.name); });

  const std::vector<std::string> near = nearest(cards, site.gpus[site.index], distance);
  std::size_t sharers = 0;
  std::size_t turn = 0;
  for (std::size_t other = 0; other < site.gpus.size(); ++other) {
    if (nearest(cards, site.gpus[other], distance) != near) continue;
    ++sharers;
    turn += std::tie(site.gpus[other], other) < std::tie(site.gpus[site.index], site.index) ? 1 : 0;
  }
  const auto first = near.begin() + static_cast<std::ptrdiff_t>(turn * near.size() / sharers);
  const std::size_t count = std::clamp<std::size_t>(near.size() / sharers, 1, kMostCards);
  return {first, first + static_cast<std::ptrdiff_t>(count)};
}

}  // namespace tokenferry::net
