// The arithmetic, as a table of functions for each instruction set.
//
// Every sum in a kernel runs in an order that depends only on the row that it belongs to. That is
// why results are the same, bit for bit, in any batch and on any number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "training/kernels.h"

namespace nextok {

// From q4_0 on, they are GGUF's. A matrix holds q5_0 as q8_0.
enum class Format { float32, float16, bfloat16, int8, int4, q4_0, q5_0, q8_0, q4_k, q5_k, q6_k };
enum class Activation { none, relu, relu_squared, gelu, gelu_tanh, silu };

constexpr int kPanel = 16;  // floats in a vector, outputs in a weight panel, positions in a KV page
constexpr int kGates = kPanel / 2;  // in a gated panel, before the values that they multiply
constexpr int kBlock = 64;          // quantised weights, or inputs, that share a scale
constexpr int kRun = 32;            // inputs that share a scale, for GGUF's weights
constexpr int kMostTileRows = 6, kMostTaps = 16;
// A core reads memory about 40% faster from this many places at once than from one.
constexpr int kStreams = 4;

// A matrix is stored as panels of 16 outputs, each of which is read strictly in order:
//   float32, float16  [input][output]
//   bfloat16          [input][output % 8][output / 8], so that a shift and a mask widen a pair
//   int8, int4        a WeightBlock for every 64 inputs
//   GGUF's            a GgufBlock for each of the file's blocks
struct Panels {
  std::byte* data;
  size_t panel_bytes;
  Format format;
  int inputs;
  // For int8 and int4. Before they are quantised, inputs are multiplied by these and weights
  // divided by them, and then each block of both is rotated, which leaves their dot products alone.
  const float* factors;
};

// Four inputs of an output lie together, as VNNI and dotprod take them: [input / 4][output][4].
// With 4 bits, a byte holds inputs i and i + 4, low and high. simd/portable.h has the offsets.
template <int Bits>
struct WeightBlock {
  int8_t values[kBlock * kPanel * Bits / 8];
  uint16_t scales[kPanel];  // laid out as bfloat16 weights are
};

struct InputBlock {
  int8_t values[kBlock];
  float scale;
  int32_t first_sum;  // what the sums start from; see simd/portable.h
};

// The numbers of 16 outputs' blocks in a GGUF file, unchanged but in another order:
//   float16  [output] scale, and with Mins another for the minimum
//   int8     [group][output] multiple of the scale, and with Mins of the other; only if Inputs > 32
//   for each 32 inputs, their values as in a WeightBlock. With 5 or 6 bits, those above the lowest
//   four follow, in bytes that hold them for every fourth input.
// Without Mins, a value is its weight's multiple of the scale plus half the range.
template <int Bits, int Inputs, int Group = kRun, bool Mins = false>
struct GgufBlock {
  static constexpr int kBits = Bits, kInputs = Inputs, kGroup = Group;
  static constexpr bool kMins = Mins;
  static constexpr int kMultiples = Inputs > kRun ? Inputs / Group * (1 + Mins) * kPanel : 0;

  uint16_t scales[1 + Mins][kPanel];
  int8_t bytes[kMultiples + Inputs * kPanel * Bits / 8];
};
using BlockQ4 = GgufBlock<4, 32>;
using BlockQ8 = GgufBlock<8, 32>;
using BlockQ4K = GgufBlock<4, 256, 32, true>;
using BlockQ5K = GgufBlock<5, 256, 32, true>;
using BlockQ6K = GgufBlock<6, 256, 16>;

struct InputRun {
  int8_t values[kRun];
  float scale;
  float sum;              // of the inputs as they are rounded, which a minimum multiplies
  int32_t first_sums[2];  // for each group
};

// How many weights a file stores together, and in how many bytes.
struct StoredUnit {
  int weights, bytes;
};
constexpr StoredUnit kStoredUnits[] = {{1, 4},     {1, 2},     {1, 2},    {},
                                       {},         {32, 18},   {32, 22},  {32, 34},
                                       {256, 144}, {256, 176}, {256, 210}};

// One output's weights as a checkpoint stores them. Without data, they are zero.
struct StoredRow {
  const void* data;
  Format format;
  int64_t stride;  // in elements
};

// y = activation(x * weights + bias), stored in whole vectors: rows of y are padded to a panel.
struct Matmul {
  Panels weights;
  const float* bias;  // may be null
  Activation activation;
  bool gated;       // see kGates
  bool accumulate;  // add to y
  const void* x;    // rows of float or, for quantised weights, of InputBlock or InputRun
  size_t x_stride;
  float* y;
  size_t y_stride;
};

// One task's share of a matmul: a run of rows, and panels that lie `step` apart.
struct Part {
  int first_row, rows;
  int first_panel, panels, step;
};

// The keys and values of one head, at the same offset in each page of a sequence:
//   keys    [width][position], which is a weight panel
//   values  [width / 16][position][width % 16]
struct HeadCache {
  std::byte* const* pages;
  size_t offset;
  int width;
  bool half;  // float16 rather than float32
};

struct Query {
  const float* vector;
  float* output;
  int position;
  int visible;        // how many keys it sees
  const float* bias;  // by key position less query position, from -reach to reach; may be null
  int reach;
  float* weights;  // receives the attention weights; may be null
  int hidden = 0;  // how many of the first keys lie behind its window
};

// x = output_gate * activation(filter(input_gate * x) + bias), for some channels of one sequence.
struct Filtering {
  float* x;
  const float *input_gate, *output_gate;  // laid out as x is; may be null
  size_t stride;
  int rows, channels, taps;
  Activation activation;
  const float *weights, *bias;  // [tap][channel]; the bias may be null
  const float* before;          // the filter's last inputs, [tap][channel] without the last tap
  float* after;                 // may be the same
  size_t tap_stride;
};

// One head's gated delta rule over the rows of one sequence. Its outputs replace its values.
struct DeltaRule {
  const float *queries, *keys;
  float* values;
  size_t stride;
  const float *decays, *strengths;
  size_t rate_stride;
  int rows, key_width, value_width;
  const float* before;  // the matrix, as panels of values: [value / 16][key][value % 16]
  float* after;         // may be the same
};

struct Kernels {
  const char* name;
  size_t cache_bytes;  // of inputs, that stay in a core's own cache while the panels pass over them

  // Fills a panel from 16 rows that begin at input `first`, which starts a block. A 16-bit or
  // GGUF matrix takes rows of its own format only.
  void (*pack)(const Panels&, int panel, const StoredRow* rows, int first, int last);
  void (*unpack)(const Panels&, int output, float* row);
  // A row of inputs as a quantised matrix takes them. A block that is not finite has a NaN scale.
  void (*quantise)(const Panels&, const float* x, void* blocks);
  void (*matmul)(const Matmul&, const Part&);
  void (*quantised_matmul)(const Matmul&, const Part&);

  // A layer norm if there is a bias, else an RMS norm.
  void (*normalise)(const float* x, float* y, int count, const float* weight, const float* bias,
                    float epsilon);

  void (*rotate)(float* x, int pairs, const float* cosines, const float* sines);
  void (*prefetch)(const HeadCache&, int page);
  void (*store_kv)(const HeadCache&, int position, const float* key, const float* value);
  // `scratch` holds kMostTileRows rows of as many whole pages as any query sees.
  void (*attend)(const HeadCache&, const Query*, int count, float scale, float* scratch);

  void (*filter)(const Filtering&);
  void (*delta_rule)(const DeltaRule&);
  // x *= sigmoid(gates), or silu(gates)
  void (*gate)(float* x, const float* gates, int count, bool silu);

  // Without `memory`, an RNN: the output is the tanh of the sums. An LSTM has four times as many
  // sums: the input gates, forget gates, candidates and output gates.
  void (*recur)(const float* sums, int width, float* output, float* memory);

  // NaN unless every value is finite.
  double (*log_sum_exp)(const float* x, int count);
  // The sum of exp(x - normaliser) * (values - origin).
  double (*expectation)(const float* x, int count, float normaliser, const float* values,
                        float origin);
  // exp((x - peak) * scale)
  void (*softmax_weights)(const float* x, int count, float peak, float scale, float* weights);
  // The sum of the values that exceed `threshold`.
  double (*sum_above)(const float* x, int count, float threshold);
  // The first index from `start` whose value exceeds `threshold`, or `count`.
  int (*find_above)(const float* x, int start, int count, float threshold);

  TrainingKernels training;
};

}  // namespace nextok
