#include "shardwright/cli/ranks.h"

#include <algorithm>
#include <cmath>

#include "shardwright/cli/shared_flags.h"
#include "shardwright/comm/rendezvous.h"
#include "shardwright/comm/round.h"
#include "shardwright/core/limits.h"

namespace shardwright::cli {

constexpr std::string_view kRankMark = "{rank}";

void Ranks::declare(FlagSet& flags) {
  flags.section("PROCESSES");
  flags.add_switch("--processes", start_processes, "Start one process for each rank");
  declare_timeout(flags);
  flags.add_whole({"--source-rank", "N", "Only this rank reads the weights, and sends out shards"},
                  group.source_rank, 0, kMaxWorldSize - 1);
  flags.add({"--wire-dtype", "TYPE", "fp16 or bf16: outputs travel rounded to this"},
            [this](const std::string& text) { group.wire_dtype = parse_float_type(text); });
}

void Ranks::declare_timeout(FlagSet& flags) {
  flags.add({"--timeout", "SECONDS", "How long a rank waits for another. Default: 60"},
            [this](const std::string& text) {
              const double ms = std::clamp(parse_number(text) * 1000, -1e15, 1e15);
              timeout = std::chrono::milliseconds(std::llround(ms));
              check_timeout(timeout);
            });
}

bool Ranks::is_per_rank(const std::string& path) { return path.find(kRankMark) != path.npos; }

std::string Ranks::path_of(std::string path, int rank) {
  while (is_per_rank(path)) {
    path.replace(path.find(kRankMark), kRankMark.size(), std::to_string(rank));
  }
  return path;
}

bool Ranks::has_one_each(const std::string& input, Serving serving) const {
  if (!in_group() || !is_per_rank(input)) return false;
  if (serving != Serving::kFrontEnd) return true;
  refuse("--input has {} in it, but under front_end serving only rank 0 has batches", kRankMark);
}

bool Ranks::has_batch(Serving serving, bool one_each, int holder) const {
  return rank() == holder || serving == Serving::kSameBatch ||
         (one_each && serving != Serving::kFrontEnd);
}

void Ranks::together(std::string_view operation, const std::function<void()>& work) const {
  together(operation, [&](const GiveUpCheck&) { work(); });
}

void Ranks::together(std::string_view operation,
                     const std::function<void(const GiveUpCheck&)>& work) const {
  if (!in_group()) return work([] {});
  shardwright::together(*group.communicator, operation, work);
}

void Ranks::look_up(const ShardedModel& model, const std::function<void()>& work) const {
  if (!in_group()) return work();
  std::exception_ptr failure = error_of(work);
  const std::exception_ptr stopping = error_of([&] { model.stop(); });
  if (!failure) failure = stopping;
  if (stopping) std::rethrow_exception(failure);
  Round(*group.communicator, "finish").exchange_headers(HeaderPayload{}, failure);
}

std::vector<std::vector<int64_t>> Ranks::gather(const std::vector<int64_t>& own) const {
  if (!in_group()) return {own};
  std::vector<std::vector<int64_t>> all(group.communicator->world_size(), own);
  std::vector<MutableTensorView> views;
  views.reserve(all.size());
  for (std::vector<int64_t>& values : all) {
    views.push_back(MutableTensorView::vector(reinterpret_cast<std::byte*>(values.data()),
                                              ScalarType::kInt64, std::ssize(values)));
  }
  group.communicator->all_gather(view_of(own), views);
  return all;
}

std::optional<int> Ranks::ranks_on_host() const {
  return in_group() ? launcher_ranks_on_host(world_size()) : std::nullopt;
}

int Ranks::default_threads() const {
  return std::max(make_thread_pool(0)->concurrency() / ranks_on_host().value_or(1), 1);
}

}  // namespace shardwright::cli
