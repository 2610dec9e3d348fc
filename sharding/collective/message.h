// What one rank sends another in a round's second step. It is complete in itself, so the rank that
// answers need not know which outputs the other has selected.
//
//   MessageHead | Question x questions | int64 offsets x (bags + 1) | ids | fp32 weights
//
// Streams with weights come first, so the weights are those of the first ids. The answer is each
// question's rows, one after the other, and has no head: the asker knows its layout.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwright/core/arithmetic.h"
#include "shardwright/sharding/collective/routes.h"

namespace shardwright {

struct MessageHead {
  int64_t questions = 0;
  int64_t bags = 0;
  int64_t ids = 0;
  int64_t weights = 0;
  int64_t id_bytes = 0;  // 4 or 8, as in the batch.

  int64_t offsets_at() const;
  int64_t ids_at() const { return offsets_at() + (bags + 1) * int64_t{sizeof(int64_t)}; }
  int64_t weights_at() const { return ids_at() + ids * id_bytes; }
  int64_t size_bytes() const {
    return questions == 0 ? 0 : weights_at() + weights * int64_t{sizeof(float)};
  }
};

// Look these bags of the message up in that stripe.
struct Question {
  int32_t table = 0;
  int32_t stripe = 0;
  int32_t table_feature = 0;
  Pooling pooling = Pooling::kSum;
  Weighting weighting = Weighting::kNone;
  ScalarType answer_type = ScalarType::kFloat32;
  int64_t first_bag = 0;
  int64_t bags = 0;
  int64_t answer_at = 0;  // In bytes.
};

inline int64_t MessageHead::offsets_at() const {
  return int64_t{sizeof(MessageHead)} + questions * int64_t{sizeof(Question)};
}

// Each question's answer starts at a multiple of this.
inline constexpr int64_t kAnswerAlignment = 4;

// The parts of a message whose head is in place. `start` is aligned to 8 bytes.
struct Message {
  std::byte* start = nullptr;

  MessageHead& head() const { return *reinterpret_cast<MessageHead*>(start); }
  std::span<Question> questions() const {
    return {reinterpret_cast<Question*>(start + sizeof(MessageHead)),
            static_cast<size_t>(head().questions)};
  }
  MutableTensorView offsets() const {
    return MutableTensorView::vector(start + head().offsets_at(), ScalarType::kInt64,
                                     head().bags + 1);
  }
  MutableTensorView ids() const {
    return MutableTensorView::vector(start + head().ids_at(),
                                     head().id_bytes == 8 ? ScalarType::kInt64 : ScalarType::kInt32,
                                     head().ids);
  }
  MutableTensorView weights() const {
    return MutableTensorView::vector(start + head().weights_at(), ScalarType::kFloat32,
                                     head().weights);
  }
};

}  // namespace shardwright
