#include "shardwright/sharding/cpu/cpu_shard_service.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "shardwright/sharding/collective/message_check.h"
#include "shardwright/sharding/cpu/input_dist.h"

namespace shardwright {
namespace {

// Whether the table is pooled and weighted so. A part of a mean is asked for as a sum.
bool suits(const Question& question, const ResidentTable& table) {
  const TableConfig& config = *table.table.config;
  const bool is_part_of_mean = config.pooling == Pooling::kMean &&
                               question.pooling == Pooling::kSum &&
                               table.stripes[question.stripe].ranks.size() > 1;
  if (question.pooling != config.pooling && !is_part_of_mean) return false;
  if (config.position_weight_count(question.table_feature) > 0) {
    return question.weighting == Weighting::kByPosition ||
           question.weighting == Weighting::kPositions;
  }
  const bool has_weights = config.is_weighted && table.table.module->kind == ModuleKind::kPooled;
  return question.weighting == (has_weights ? Weighting::kBatch : Weighting::kNone);
}

void check_layout(const Message& message, int64_t bytes, int sender) {
  require_sound(bytes >= int64_t{sizeof(MessageHead)}, sender);
  const MessageHead& head = message.head();
  require_sound(within(head.questions, bytes) && within(head.bags, bytes) &&
                    within(head.ids, bytes) && within(head.weights, head.ids) &&
                    (head.id_bytes == 4 || head.id_bytes == 8) && head.size_bytes() == bytes,
                sender);
  const std::span<const int64_t> offsets(message.offsets().as<int64_t>(), head.bags + 1);
  require_sound(
      offsets.front() == 0 && offsets.back() == head.ids && std::ranges::is_sorted(offsets),
      sender);
}

}  // namespace

void CpuShardService::add_message(int sender, MutableBytes bytes, MutableBytes answer) {
  if (bytes.empty()) return;
  const Message message{bytes.data()};
  check_layout(message, std::ssize(bytes), sender);
  Batch& batch = batches_[sender];
  batch.values = message.ids();
  batch.offsets = message.offsets();
  batch.weights = message.weights();
  const int64_t* offsets = message.offsets().as<int64_t>();

  for (const Question& question : message.questions()) {
    require_sound(within(question.table, std::ssize(weights_->tables()) - 1), sender);
    const ResidentTable& table = weights_->tables()[question.table];
    require_sound(
        within(question.stripe, std::ssize(table.stripes) - 1) &&
            within(question.table_feature, std::ssize(table.table.config->feature_names) - 1) &&
            within(question.first_bag, message.head().bags) &&
            within(question.bags, message.head().bags - question.first_bag) &&
            is_output_type(question.answer_type) &&
            within(question.answer_at, std::ssize(answer)) &&
            question.answer_at % kAnswerAlignment == 0 && suits(question, table),
        sender);
    const ResidentColumns& columns = table.stripes[question.stripe].resident;
    const int64_t first_id = offsets[question.first_bag];
    const int64_t end_id = offsets[question.first_bag + question.bags];
    BagLookup lookup{.table = &columns,
                     .pooling = question.pooling,
                     .uses_batch_weights = question.weighting == Weighting::kBatch ||
                                           question.weighting == Weighting::kPositions,
                     .first_bag = question.first_bag,
                     .bags = question.bags,
                     .first_id = first_id,
                     .ids = end_id - first_id,
                     .out = answer.data() + question.answer_at,
                     .out_stride_bytes = columns.columns * element_bytes(question.answer_type)};
    const int64_t rows = lookup.pooling == Pooling::kNone ? lookup.ids : lookup.bags;
    require_sound(rows * lookup.out_stride_bytes <= std::ssize(answer) - question.answer_at &&
                      (!lookup.uses_batch_weights || end_id <= message.head().weights) &&
                      std::ranges::any_of(columns.segments, &RowSegment::rows),
                  sender);

    if (question.weighting == Weighting::kByPosition) {
      lookup.position_weights = table.position_weights(question.table_feature);
      for (int64_t bag = lookup.first_bag; bag < lookup.first_bag + lookup.bags; ++bag) {
        require_sound(offsets[bag + 1] - offsets[bag] <= std::ssize(lookup.position_weights),
                      sender);
      }
    } else if (question.weighting == Weighting::kPositions) {
      const std::span<const float> by_position = table.position_weights(question.table_feature);
      for (float& slot : std::span(message.weights().as<float>() + first_id, lookup.ids)) {
        require_sound(std::bit_cast<uint32_t>(slot) < by_position.size(), sender);
        slot = by_position[std::bit_cast<uint32_t>(slot)];
      }
    }
    jobs_.push_back({&batch, question.answer_type, lookup});
  }
}

void CpuShardService::add_own_legs(const MicroBatch& piece, const RankBuffers& answers) {
  const Routes& routes = piece.routes();
  for (const Ask& ask : routes.asks) {
    const MicroBatch::FeaturePart& part = piece.feature(ask.feature);
    for (size_t l = ask.first_leg; l < ask.first_leg + ask.legs; ++l) {
      if (routes.legs[l].rank != routes.options.rank) continue;
      jobs_.push_back(
          {&piece.batch().batch(),
           ask.answer_type,
           {.table = &ask.stripe->resident,
            .pooling = answer_pooling(ask),
            .uses_batch_weights = ask.weighting == Weighting::kBatch,
            .position_weights = weights_->tables()[ask.table].position_weights(ask.table_feature),
            .first_bag = part.first_bag,
            .bags = part.bags,
            .first_id = part.first_id,
            .ids = part.ids,
            .out = answers[piece.leg(l).region].data() + piece.leg(l).at,
            .out_stride_bytes = ask.answer_row_bytes}});
    }
  }
}

void CpuShardService::run(Executor& executor) {
  if (jobs_.empty()) return;
  costs_.clear();
  for (const Job& job : jobs_) {
    const BagLookup& lookup = job.lookup;
    const int64_t rows = lookup.pooling == Pooling::kNone ? lookup.ids : lookup.bags;
    costs_.add(static_cast<double>(lookup.ids) * id_cost_ns(*lookup.table) +
               static_cast<double>(rows) * row_cost_ns(lookup.out_stride_bytes));
  }
  const int64_t tasks = costs_.count_tasks(executor.concurrency());
  executor.parallel_for(tasks, [&](int64_t task) {
    std::optional<LookupPipeline> pipeline;
    const Job* previous = nullptr;
    costs_.for_each_part(task, tasks, [&](size_t index, double from, double to) {
      const Job& job = jobs_[index];
      if (!previous || previous->batch != job.batch || previous->answer_type != job.answer_type) {
        if (pipeline) pipeline->flush();
        pipeline.emplace(*job.batch, job.answer_type);
      }
      previous = &job;
      BagLookup part = job.lookup;
      const auto begin = static_cast<int64_t>(from * static_cast<double>(part.bags));
      const auto end = static_cast<int64_t>(to * static_cast<double>(part.bags));
      if (end - begin < part.bags) {
        const BagLengths lengths(*job.batch);
        const int64_t ids_before = lengths.sum(part.first_bag, part.first_bag + begin);
        part.first_id += ids_before;
        part.first_bag += begin;
        part.bags = end - begin;
        part.ids = lengths.sum(part.first_bag, part.first_bag + part.bags);
        part.out += (part.pooling == Pooling::kNone ? ids_before : begin) * part.out_stride_bytes;
      }
      pipeline->add(part);
    });
    if (pipeline) pipeline->flush();
  });
}

}  // namespace shardwright
