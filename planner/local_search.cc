#include "shardwright/planner/local_search.h"

#include <algorithm>
#include <array>
#include <utility>

namespace shardwright::planning {

LocalSearch::LocalSearch(Layout layout, double score_ms, std::vector<Load> prices, Budget& budget,
                         const Preference* preference)
    : problem_(layout.problem()),
      layout_(std::move(layout)),
      prices_(std::move(prices)),
      budget_(budget),
      preference_(preference),
      strained_(problem_.world_size()),
      overfull_(problem_.world_size()),
      slow_(problem_.world_size()),
      is_changed_(problem_.items.size()) {
  prices_.resize(problem_.ranks.size(), {.ms = 1});
  double mean_price = 0;
  for (const Load& price : prices_) mean_price += price.ms / problem_.world_size();
  for (Load& price : prices_) price = {price.ms / mean_price, price.bytes / mean_price};
  Load spare;
  for (const Rank& rank : problem_.ranks) spare = spare + Load{-rank.base_ms, rank.room_bytes};
  const double ranks = problem_.world_size();
  spare.ms += problem_.sums_ranks ? score_ms : score_ms * ranks;
  per_unit_ = {spare.ms > 0 ? ranks / spare.ms : 0, ranks / std::max(spare.bytes, 1.0)};
  for (int item = 0; item < problem_.item_count(); ++item)
    price_ += price_of_item(item, layout_.assignments()[item]);
}

void LocalSearch::aim_at(double target_ms, double slow_ms) {
  target_ms_ = target_ms;
  slow_ms_ = slow_ms;
  review_all();
  budget_.spend(3.0 * problem_.world_size());
}

void LocalSearch::adapt_memory_weight() {
  weights_.memory = std::clamp(weights_.memory * (fits_memory() ? 0.7 : 1.4), 0.5, 1e4);
}

bool LocalSearch::step() {
  return rng_.chance(1.0 / (4 + problem_.world_size())) ? try_new_shape() : try_transfers();
}

void LocalSearch::save_to(std::vector<Assignment>& saved) {
  for (const int item : changed_) {
    saved[item] = layout_.assignments()[item];
    is_changed_[item] = false;
  }
  changed_.clear();
}

void LocalSearch::restore_from(const std::vector<Assignment>& saved) {
  for (const int item : changed_) {
    price_ += price_of_item(item, saved[item]) - price_of_item(item, layout_.assignments()[item]);
    layout_.assign(item, saved[item]);
    is_changed_[item] = false;
  }
  changed_.clear();
  review_all();
}

double LocalSearch::strain(int rank, Load load) const {
  const double late = std::max(load.ms - target_ms_, 0.0) * per_unit_.ms;
  const double over = std::max(load.bytes - problem_.ranks[rank].room_bytes, 0.0) * per_unit_.bytes;
  const double work_ms = prices_[rank].ms * load.ms + prices_[rank].bytes * load.bytes;
  return weights_.work * work_ms * per_unit_.ms +
         std::max(prices_[rank].ms, 1.0) * late * (1 + 30 * late) +
         (over > 0 ? weights_.memory * (over + 0.01) : 0);
}

double LocalSearch::total_strain() const {
  double total = 0;
  for (int rank = 0; rank < problem_.world_size(); ++rank)
    total += strain(rank, layout_.load(rank));
  return total;
}

double LocalSearch::price_of_item(int item, const Assignment& assignment) const {
  return preference_ == nullptr ? 0 : price_of(*preference_, problem_, item, assignment);
}

double LocalSearch::price_change(const Resident& piece, const Transfer& transfer) const {
  if (preference_ == nullptr) return 0;
  const auto price = [&](Cut cut, Piece part, double bytes) {
    return part.size == 0 ? 0 : preference_->price(piece.item, cut, part, bytes);
  };
  const Cut old_cut = layout_.assignments()[piece.item].cut;
  const int to = transfer.destination.rank;
  const Resident* const found = layout_.find(piece.item, to);
  const Resident sibling = found != nullptr ? *found : Resident{};
  return price(transfer.cut, transfer.source, (piece.load + transfer.source_change).bytes) +
         price(transfer.cut, transfer.destination,
               (sibling.load + transfer.destination_change).bytes) -
         price(old_cut, {transfer.source.rank, piece.size}, piece.load.bytes) -
         price(old_cut, {to, sibling.size}, sibling.load.bytes);
}

void LocalSearch::review(int rank) {
  const Load load = layout_.load(rank);
  const bool overfull = load.bytes > problem_.ranks[rank].room_bytes;
  overfull_.set(rank, overfull);
  slow_.set(rank, load.ms >= slow_ms_);
  strained_.set(rank, overfull || load.ms > target_ms_);
}

void LocalSearch::review_all() {
  for (int rank = 0; rank < problem_.world_size(); ++rank) review(rank);
}

void LocalSearch::note_change(int item) {
  if (!is_changed_[item]) changed_.push_back(item);
  is_changed_[item] = true;
}

int LocalSearch::pick_source() {
  if (!strained_.ranks().empty() && rng_.chance(0.5)) return rng_.pick(strained_.ranks());
  return static_cast<int>(rng_.below(problem_.ranks.size()));
}

// A transfer, and perhaps more that each carry on from where the last one arrived.
bool LocalSearch::try_transfers() {
  constexpr size_t kLongestChain = 3;
  std::array<Transfer, kLongestChain> chain;
  std::array<int, kLongestChain + 1> ranks{pick_source()};
  std::array<Load, kLongestChain + 1> loads{layout_.load(ranks[0])};
  const double most_added = allowance();
  budget_.spend(10);
  size_t touched = 1;
  size_t from = 0;
  double before = strain(ranks[0], loads[0]);
  double added_price = 0;
  for (size_t length = 0; length < kLongestChain; ++length) {
    const std::vector<Resident>& residents = layout_.residents(ranks[from]);
    if (residents.empty()) return false;
    const Resident& piece = rng_.pick(residents);
    if (std::ranges::count(chain.begin(), chain.begin() + length, piece.item, &Transfer::item) > 0)
      return false;
    const int rank =
        proposer_.destination(piece.item, from != 0 ? std::optional(ranks[0]) : std::nullopt);
    if (rank == ranks[from]) return false;
    const size_t to = std::find(ranks.begin(), ranks.begin() + touched, rank) - ranks.begin();
    if (to == touched) {
      ranks[touched] = rank;
      loads[touched++] = layout_.load(rank);
      before += strain(rank, loads[to]);
    }
    chain[length] =
        proposer_.transfer(piece, {ranks[from], loads[from]}, {rank, loads[to]}, target_ms_);
    loads[from] = loads[from] + chain[length].source_change;
    loads[to] = loads[to] + chain[length].destination_change;
    added_price += price_change(piece, chain[length]);

    double after = weights_.price * added_price;
    for (size_t i = 0; i < touched; ++i) after += strain(ranks[i], loads[i]);
    if (after - before <= most_added) {
      price_ += added_price;
      commit(std::span(chain).first(length + 1), std::span(ranks).first(touched));
      return true;
    }
    if (strain(ranks[to], loads[to]) >= strain(ranks[from], loads[from]) || length == 0) from = to;
  }
  return false;
}

void LocalSearch::commit(std::span<const Transfer> chain, std::span<const int> ranks) {
  for (const Transfer& transfer : chain) {
    apply_transfer(transfer, layout_, scratch_);
    note_change(transfer.item);
    budget_.spend(kTransferCost / 2 * static_cast<double>(scratch_.pieces.size()));
  }
  for (const int rank : ranks) review(rank);
}

// Takes an item out and puts it back anew. This is how spreads come and go.
bool LocalSearch::try_new_shape() {
  const std::vector<Resident>& residents = layout_.residents(pick_source());
  const int item = residents.empty() || rng_.chance(0.5)
                       ? static_cast<int>(rng_.below(problem_.items.size()))
                       : rng_.pick(residents).item;
  scratch_ = layout_.assignments()[item];
  layout_.assign(item, {});
  const std::optional<Assignment> shape = proposer_.shape(
      item, scratch_.cut, rng_.chance(0.5) || problem_.sums_ranks ? target_ms_ : slow_ms_);
  layout_.assign(item, scratch_);
  budget_.spend(3 * kTransferCost);
  return shape && try_assignment(item, *shape);
}

bool LocalSearch::try_assignment(int item, const Assignment& assignment) {
  budget_.spend(8.0 * problem_.world_size());
  const double before = total_strain();
  scratch_ = layout_.assignments()[item];
  const double added_price = price_of_item(item, assignment) - price_of_item(item, scratch_);
  layout_.assign(item, assignment);
  if (total_strain() - before + weights_.price * added_price > allowance()) {
    layout_.assign(item, scratch_);
    return false;
  }
  price_ += added_price;
  note_change(item);
  review_all();
  return true;
}

}  // namespace shardwright::planning
