#include <cmath>
#include <limits>
#include <numeric>

#include <fmt/format.h>

#include "shardwright/core/random.h"
#include "shardwright/quant/cuda/transfer.h"
#include "shardwright/quant/row_codec.h"
#include "shardwright/tests/cuda/canvas.h"
#include "shardwright/tests/cuda/kernel_checks.h"

namespace shardwright::cuda {
namespace {

using Rows = std::vector<std::vector<float>>;

constexpr std::array kFloatTypes = {ScalarType::kFloat32, ScalarType::kFloat16,
                                    ScalarType::kBFloat16};

// Values that `type` holds exactly.
Rows draw_rows(int64_t rows, int64_t columns, ScalarType type, Random& random) {
  Rows values(rows, std::vector<float>(columns));
  for (std::vector<float>& row : values) {
    const auto size = static_cast<float>(std::exp2(random.between(-26, 10)));
    for (float& value : row) {
      value = static_cast<float>(random.unit() - 0.4) * size;
      if (type == ScalarType::kFloat16) value = fp16_to_float(float_to_fp16(value));
      if (type == ScalarType::kBFloat16) value = bf16_to_float(float_to_bf16(value));
    }
  }
  return values;
}

Matrix upload_rows(const Rows& rows, ScalarType type, Arrangement arrangement, Scratch& scratch) {
  Canvas canvas(type, std::ssize(rows), std::ssize(rows[0]), arrangement, scratch);
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    for (int64_t c = 0; c < std::ssize(rows[r]); ++c) canvas.expect(r, c, rows[r][c]);
  }
  canvas.paint();
  return canvas.matrix();
}

// Quantizes the columns from `first_column` on, and compares with the scalar codec.
void check_quantizer(const Rows& rows, const Matrix& values, DataType type, int64_t first_column,
                     Scratch& scratch) {
  const int64_t count = std::ssize(rows);
  const int64_t dim = std::ssize(rows[0]);
  const int64_t stride = round_up(row_bytes(type, dim - first_column), 16);
  const QuantizeKernel kernel = {values,
                                 count,
                                 dim,
                                 first_column,
                                 dim - first_column,
                                 type,
                                 scratch.bytes(count * stride),
                                 stride,
                                 scratch.upload(std::vector<uint64_t>{rows.size()})};
  scratch.stream().launch(kernel);

  std::vector<uint8_t> expected;
  const Tensor whole = Tensor::matrix(ScalarType::kUInt8, 1, row_bytes(type, dim));
  int64_t good = 0;
  for (; good < count && quantize_row(type, rows[good], whole.view.data); ++good) {
    expected.resize(expected.size() + stride);
    auto* cut = reinterpret_cast<std::byte*>(&expected[good * stride]);
    copy_columns({type, first_column, 0, kernel.columns}, whole.view,
                 MutableTensorView::matrix(cut, ScalarType::kUInt8, 1, stride));
  }
  require_equal(fetch(reinterpret_cast<uint8_t*>(kernel.out), good * stride, scratch), expected,
                fmt::format("the bytes of {} at dim {}", type, dim));
  require_equal(static_cast<int64_t>(fetch(kernel.first_bad_row, 1, scratch)[0]), good,
                "the first bad row");
}

void the_quantizer_gives_the_codecs_bytes(Scratch& scratch) {
  Random random(1);
  for (const int64_t dim : {1, 2, 3, 5, 15, 16, 17, 33, 128, 300}) {
    for (const ScalarType source : kFloatTypes) {
      const Rows rows = draw_rows(21, dim, source, random);
      const Matrix values =
          upload_rows(rows, source, static_cast<Arrangement>(random.between(0, 2)), scratch);
      for (const DataType type : kDataTypes) {
        check_quantizer(rows, values, type, random.between(0, dim / 2), scratch);
      }
    }
  }
}

void the_quantizer_on_edge_rows(Scratch& scratch) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  Rows rows(6, std::vector<float>(20, 1));  // The first is constant.
  rows[1][3] = -0.0F;                       // The later zero is in the lower thread.
  rows[1][17] = 0.0F;
  rows[2][3] = 0.0F;
  rows[2][17] = -0.0F;
  std::iota(rows[3].begin(), rows[3].end(), -0.5F);  // Ties, once the scale is 1.
  rows[3].front() = 0;
  rows[3].back() = 255;
  rows[4].assign(20, 1000.3F);  // The bias rounds up, so the scale is negative.
  for (const float last :
       {2.0F, 65'519.0F, 65'520.0F, -70'000.0F, 1e6F, kInfinity, std::nanf("")}) {
    rows[5][18] = last;
    const Matrix values = upload_rows(rows, ScalarType::kFloat32, Arrangement::kAligned, scratch);
    for (const DataType type : kDataTypes) check_quantizer(rows, values, type, 0, scratch);
  }
}

void parts_are_summed_in_order_and_placed(Scratch& scratch) {
  constexpr int64_t kRows = 40;
  Random random(1);
  std::vector<int64_t> offsets = {7};
  std::vector<int64_t> origins;
  for (int64_t r = 0; r < kRows; ++r) {
    offsets.push_back(offsets.back() + r % 5);
    origins.push_back(100 + r * 7 % kRows);
  }
  for (const int64_t columns : {1, 4, 7, 64}) {
    for (const ScalarType type : kFloatTypes) {
      const auto arrangement = static_cast<Arrangement>(random.between(0, 2));
      std::vector<Rows> terms;
      std::vector<Matrix> parts;
      for (const ScalarType part : kFloatTypes) {
        terms.push_back(draw_rows(kRows, columns, part, random));
        parts.push_back(upload_rows(terms.back(), part, arrangement, scratch));
      }
      Canvas out(type, kRows, columns, arrangement, scratch);
      for (int64_t i = 0; i < kRows * columns; ++i) {
        const int64_t r = i / columns;
        const int64_t c = i % columns;
        const auto length = static_cast<float>(std::max<int64_t>(r % 5, 1));
        out.expect(r * 7 % kRows, c, (terms[0][r][c] + terms[1][r][c] + terms[2][r][c]) / length);
      }
      TaskList<AssembleTask> tasks;
      tasks.add({scratch.upload(parts), 3, kRows, columns, scratch.upload(offsets),
                 scratch.upload(origins), 100, out.matrix()});
      scratch.stream().launch(AssembleKernel{tasks.upload(scratch)});
      out.verify("the assembled bytes");
    }
  }
}

void shared_bags_are_expanded(Scratch& scratch) {
  constexpr int64_t kColumns = 9;
  Random random(1);
  const Rows rows = draw_rows(5, kColumns, ScalarType::kFloat16, random);
  for (const bool is_sequence : {false, true}) {
    // The bags hold 2, 0 and 3 ids, and the samples have bags 2, 1, 0 and 2.
    const std::vector<int> sources =
        is_sequence ? std::vector{2, 3, 4, 0, 1, 2, 3, 4} : std::vector{2, 1, 0, 2};
    Canvas out(ScalarType::kFloat16, std::ssize(sources), kColumns, Arrangement::kAligned, scratch);
    for (int64_t i = 0; i < std::ssize(sources) * kColumns; ++i) {
      out.expect(i / kColumns, i % kColumns, rows[sources[i / kColumns]][i % kColumns]);
    }
    ExpandTask task = {upload_rows(rows, ScalarType::kFloat16, Arrangement::kAligned, scratch),
                       out.matrix(),
                       std::ssize(sources),
                       kColumns,
                       upload_indices({2, 1, 0, 2}, false, 1, scratch),
                       4,
                       3};
    if (is_sequence) {
      task.bag_offsets = scratch.upload(std::vector<int64_t>{10, 12, 12, 15});
      task.sample_offsets = scratch.upload(std::vector<int64_t>{0, 3, 3, 5, 8});
    }
    TaskList<ExpandTask> tasks;
    tasks.add(task);
    scratch.stream().launch(ExpandKernel{tasks.upload(scratch)});
    out.verify("the expanded bytes");
  }
}

void strided_tensors_survive_the_round_trip(Scratch& scratch) {
  Random random(1);
  for (const ScalarType type :
       {ScalarType::kUInt8, ScalarType::kFloat16, ScalarType::kInt32, ScalarType::kInt64}) {
    const int64_t rows = type == ScalarType::kInt64 ? 50'000 : 3;  // More than a pinned block.
    std::vector<uint8_t> bytes(rows * 5 * element_bytes(type));
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random.bits());
    const TensorView slice =
        TensorView::matrix(reinterpret_cast<std::byte*>(bytes.data()), type, rows, 5)
            .slice_columns(1, 3);
    MutableTensorView transposed = scratch.matrix(type, rows, 3);
    transposed.strides = {1, rows};
    copy_tensor(slice, transposed, scratch.stream());
    const auto bytes_of = [](const Tensor& tensor) {
      return std::vector(tensor.view.as<uint8_t>(),
                         tensor.view.as<uint8_t>() + tensor.view.size_bytes());
    };
    require_equal(bytes_of(copy_to_host(transposed.slice_columns(1, 2), scratch.stream())),
                  bytes_of(contiguous_copy(slice.slice_columns(1, 2))), "the bytes");
  }
}

}  // namespace

std::vector<KernelCheck> row_checks() {
  return {{"TheQuantizerGivesTheCodecsBytes", the_quantizer_gives_the_codecs_bytes},
          {"TheQuantizerOnEdgeRows", the_quantizer_on_edge_rows},
          {"PartsAreSummedInOrderAndPlaced", parts_are_summed_in_order_and_placed},
          {"SharedBagsAreExpanded", shared_bags_are_expanded},
          {"StridedTensorsSurviveTheRoundTrip", strided_tensors_survive_the_round_trip}};
}

}  // namespace shardwright::cuda
