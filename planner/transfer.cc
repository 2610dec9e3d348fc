#include "shardwright/planner/transfer.h"

#include <algorithm>
#include <cmath>

namespace shardwright::planning {
namespace {

// All of the piece, if no part of it would be legal.
int64_t legal_amount(const SearchSpace& space, const TransferRequest& request, int64_t size,
                     bool joins) {
  if (request.share >= 1 || request.cut == Cut::kWhole) return size;
  const bool by_columns = request.cut == Cut::kColumns;
  const int64_t step = by_columns ? space.columns->step : 1;
  const int64_t least = by_columns ? space.columns->least : 1;
  const int64_t fewest_steps = joins ? 1 : ceil_div(least, step);
  const int64_t most_steps = (size - least) / step;
  if (most_steps < fewest_steps) return size;
  const double steps =
      std::max(request.share, 0.0) * static_cast<double>(size) / static_cast<double>(step);
  return std::clamp<int64_t>(std::llround(steps), fewest_steps, most_steps) * step;
}

}  // namespace

Transfer price_transfer(const Layout& layout, const Resident& piece,
                        const TransferRequest& request) {
  const Problem& problem = layout.problem();
  const SearchSpace& space = problem.space_of(piece.item);
  const bool is_whole = layout.assignments()[piece.item].cut == Cut::kWhole;
  const Resident* sibling = is_whole ? nullptr : layout.find(piece.item, request.to);
  const int64_t size = is_whole ? extent(space, request.cut) : piece.size;
  const int64_t amount = legal_amount(space, request, size, sibling != nullptr);

  Transfer transfer{piece.item, request.cut, {request.from, size - amount}, {request.to, amount}};
  if (sibling != nullptr) transfer.destination.size += sibling->size;
  const auto load_of = [&](const Piece& part) {
    return problem.ranks[part.rank].load(problem.piece_cost(space, request.cut, part.size));
  };
  transfer.source_change = load_of(transfer.source) - piece.load;
  transfer.destination_change =
      load_of(transfer.destination) - (sibling != nullptr ? sibling->load : Load{});
  return transfer;
}

void apply_transfer(const Transfer& transfer, Layout& layout, Assignment& scratch) {
  scratch.cut = transfer.cut;
  scratch.pieces.clear();
  for (const Piece& piece : layout.assignments()[transfer.item].pieces) {
    if (piece.rank != transfer.source.rank && piece.rank != transfer.destination.rank) {
      scratch.pieces.push_back(piece);
    }
  }
  if (transfer.source.size > 0) scratch.pieces.push_back(transfer.source);
  scratch.pieces.push_back(transfer.destination);
  layout.assign(transfer.item, scratch);
}

}  // namespace shardwright::planning
