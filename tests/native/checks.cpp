// Checks the kernels of every instruction set that runs here against plain loops in double
// precision. It needs no Python, so it also runs under qemu and the sanitizers.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "common.h"
#include "dispatch.h"
#include "kv_cache.h"
#include "matrix.h"
#include "selection.h"
#include "thread_pool.h"

using namespace nextok;

namespace {

int passed = 0, failed = 0;
std::mt19937 generator(1);

void expect(bool holds, const char* set, const char* what) {
  (holds ? passed : failed)++;
  if (!holds) std::printf("FAILED on %s: %s\n", set, what);
}

std::vector<float> normal(size_t count, float deviation = 1) {
  std::normal_distribution<float> distribution(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = distribution(generator);
  return values;
}

bool near(double value, double expected, double tolerance) {
  return std::abs(value - expected) <= tolerance * (1 + std::abs(expected));
}

// Rounds a weight towards zero, in place, to a 16-bit format, and returns its bits.
uint16_t shorten(float& weight, Format format) {
  uint32_t bits = std::bit_cast<uint32_t>(weight), sign = bits >> 16 & 0x8000;
  if (format == Format::bfloat16) {
    weight = std::bit_cast<float>(bits & 0xffff0000);
    return bits >> 16;
  }
  int exponent = std::max(-14, std::ilogb(weight));
  int steps = static_cast<int>(std::ldexp(std::abs(weight), 10 - exponent));
  weight = std::copysign(std::ldexp(static_cast<float>(steps), exponent - 10), weight);
  return sign | (((exponent + 14) << 10) + steps);
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::relu:
      return std::max(x, 0.0);
    case Activation::relu_squared:
      return x > 0 ? x * x : 0;
    case Activation::gelu:
      return x * (1 + std::erf(x / std::sqrt(2))) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::acos(-1)) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

// What a matmul sees of a row: its blocks' values, rotated back by the definition of the transform.
std::vector<double> dequantised(const Panels& matrix, const InputBlock* blocks) {
  std::vector<double> x(matrix.inputs);
  for (int i = 0; i < matrix.inputs; i++) {
    const InputBlock& block = blocks[i / kBlock];
    for (unsigned j = 0; j < kBlock; j++) {
      x[i] += (std::popcount(i & j) % 2 ? -1 : 1) * block.values[j] * double{block.scale};
    }
    x[i] /= kBlock * matrix.factors[i];
  }
  return x;
}

// Whether the squared error is within a share of the squared size.
bool close(std::span<const float> values, const auto& found, double share) {
  double error = 0, size = 0;
  for (size_t i = 0; i < values.size(); i++) {
    error += std::pow(found[i] - values[i], 2), size += std::pow(values[i], 2);
  }
  return error <= share * size;
}

void check_matmul(const Kernels& k, Format format, int rows, int outputs, int inputs, int variant) {
  Arena arena;
  bool quantised = is_quantised(format), sixteen = !quantised && format != Format::float32;
  std::vector<float> weights = normal(outputs * inputs, 1 / std::sqrt(inputs));
  std::vector<float> bias = normal(outputs), x = normal(rows * inputs, 2),
                     balance = normal(quantised * inputs, 0.2f);
  for (float& factor : balance) factor = std::exp(factor);
  weights[0] = 3e-6f;  // subnormal in float16
  Matrix matrix(arena, outputs, inputs, format, bias, balance);
  std::vector<uint16_t> bits;
  for (size_t i = 0; sixteen && i < weights.size(); i++)
    bits.push_back(shorten(weights[i], format));
  std::vector<StoredRow> stored(round_up(outputs, kPanel));
  for (int o = 0; o < outputs; o++) {
    stored[o] = sixteen ? StoredRow{&bits[o * inputs], format, 1}
                        : StoredRow{&weights[o * inputs], Format::float32, 1};
  }
  for (int p = 0; p < matrix.panel_count(); p++)
    k.pack(matrix.panels(), p, &stored[p * kPanel], 0, inputs);
  std::vector<float> unpacked(weights.size());
  for (int o = 0; o < outputs; o++) k.unpack(matrix.panels(), o, &unpacked[o * inputs]);
  double share = format == Format::int4 ? 0.015 : format == Format::int8 ? 1e-4 : 0;
  expect(close(weights, unpacked, share), k.name, "packing keeps the weights");

  size_t blocks = divide_up(inputs, kBlock), stride = round_up(outputs, kPanel);
  std::vector<InputBlock> rounded(rows * blocks);
  std::vector<double> seen(x.begin(), x.end());
  for (int r = 0; quantised && r < rows; r++) {
    k.quantise(matrix.panels(), &x[r * inputs], &rounded[r * blocks]);
    std::ranges::copy(dequantised(matrix.panels(), &rounded[r * blocks]), &seen[r * inputs]);
  }
  expect(close(x, seen, 2e-4), k.name, "quantising keeps the inputs");
  std::vector<float> before = normal(rows * stride), y = before, alone = before;
  bool gated = outputs % kPanel == 0, accumulate = !gated && variant % 2;
  auto activation = static_cast<Activation>(variant % 6);
  Matmul job{matrix.panels(),
             matrix.bias(),
             activation,
             gated,
             accumulate,
             quantised ? static_cast<void*>(rounded.data()) : x.data(),
             quantised ? blocks : inputs,
             y.data(),
             stride};
  auto matmul = quantised ? k.quantised_matmul : k.matmul;
  matmul(job, {0, rows, 0, matrix.panel_count(), 1});
  job.y = alone.data();
  for (int r = 0; r < rows; r++) {
    for (int first : {0, 1}) matmul(job, {r, 1, first, (matrix.panel_count() + 1 - first) / 2, 2});
  }
  expect(y == alone, k.name, "a row's matmul does not depend on its neighbours");

  // The rounding errors of a last block's padding have a product too, which unpacking omits.
  double tolerance = quantised && inputs % kBlock ? 5e-3 : 5e-5;
  bool right = true;
  for (int r = 0; r < rows; r++) {
    auto sum = [&](int o) {
      double total = bias[o];
      for (int i = 0; i < inputs; i++) total += unpacked[o * inputs + i] * seen[r * inputs + i];
      return total;
    };
    for (int o = 0; o < (gated ? outputs / 2 : outputs); o++) {
      int gate = o / kGates * kPanel + o % kGates;
      double expected = gated ? activated(activation, sum(gate)) * sum(gate + kGates)
                              : activated(activation, sum(o)) + accumulate * before[r * stride + o];
      right &= near(y[r * stride + o], expected, tolerance);
    }
  }
  expect(right, k.name, "matmuls");
}

// The largest integers of either sign, where a sum in 16 bits could saturate or wrap. An input of
// the first place rotates to equal values, and one of the second to values that alternate.
void check_extremes(const Kernels& k, Format format) {
  Arena arena;
  Matrix matrix(arena, kPanel, kBlock, format, {});
  for (int variant = 0; variant < 16; variant++) {
    float weights[kBlock] = {}, x[kBlock] = {}, y[kPanel];
    weights[variant & 1] = variant & 2 ? 127 : -127, x[variant >> 2 & 1] = variant & 8 ? 3 : -3;
    std::vector<StoredRow> rows(kPanel, {weights, Format::float32, 1});
    k.pack(matrix.panels(), 0, rows.data(), 0, kBlock);
    k.unpack(matrix.panels(), 0, weights);
    InputBlock rounded;
    k.quantise(matrix.panels(), x, &rounded);
    k.quantised_matmul(
        {matrix.panels(), nullptr, Activation::none, false, false, &rounded, 1, y, kPanel},
        {0, 1, 0, 1, 1});
    std::vector<double> seen = dequantised(matrix.panels(), &rounded);
    expect(near(y[0], weights[0] * seen[0] + weights[1] * seen[1], 1e-5), k.name,
           "extreme integers");
  }
}

void check_attention(const Kernels& k, int width, int length, int count, bool half, int window) {
  KVCache history{std::make_shared<PagePool>(2 * kv_head_bytes(width, half), half)};
  history.reserve(length);
  std::vector<std::byte*> pages;
  for (const Memory& page : history.pages) {
    std::memset(page.get(), 0xff, history.pool->page_bytes);  // NaN wherever nothing is stored
    pages.push_back(page.get());
  }
  HeadCache cache{pages.data(), kv_head_bytes(width, half), width, half};
  std::vector<float> keys = normal(length * width), values = normal(length * width);
  for (int p = 0; p < length; p++) k.store_kv(cache, p, &keys[p * width], &values[p * width]);

  constexpr int kReach = 5;
  std::vector<float> vectors = normal(count * width), bias = normal(2 * kReach + 1);
  std::vector<float> outputs(count * width), alone(count * width), weights(count * length);
  std::vector<float> scratch(kMostTileRows * round_up(length, kPanel));
  std::vector<Query> queries;
  for (int q = 0; q < count; q++) {
    int visible = std::max(1, length - 3 * q);
    queries.push_back({&vectors[q * width], &outputs[q * width], visible / 2, visible,
                       &bias[kReach], kReach, &weights[q * length]});
    queries.back().hidden = window ? std::max(0, visible - window) : 0;
  }
  float scale = 1 / std::sqrt(width);
  k.attend(cache, queries.data(), count, scale, scratch.data());
  bool right = true;
  for (int q = 0; q < count; q++) {
    Query query = queries[q];
    std::vector<double> expected(query.visible), mixed(width);
    double total = 0;
    for (int p = query.hidden; p < query.visible; p++) {
      double score = 0;
      for (int i = 0; i < width; i++) score += double{query.vector[i]} * keys[p * width + i];
      int distance = std::clamp(p - query.position, -kReach, kReach);
      total += expected[p] = std::exp(score * scale + query.bias[distance]);
    }
    double tolerance = half ? 3e-3 : 1e-5;
    for (int p = 0; p < query.visible; p++) {
      right &= near(query.weights[p], expected[p] / total, tolerance);
      for (int i = 0; i < width; i++) mixed[i] += expected[p] / total * values[p * width + i];
    }
    for (int i = 0; i < width; i++) right &= near(query.output[i], mixed[i], tolerance);
    query.output = &alone[q * width];
    k.attend(cache, &query, 1, scale, scratch.data());
  }
  expect(right, k.name, "attention");
  expect(outputs == alone, k.name, "a query's attention does not depend on its neighbours");
}

void check_rows(const Kernels& k, int count) {
  std::vector<float> x = normal(count, 9), weight = normal(count), bias = normal(count), y(count);
  for (bool centred : {false, true}) {
    double mean = 0, squares = 0;
    for (float value : x) mean += centred * double{value} / count;
    for (float value : x) squares += (value - mean) * (value - mean) / count;
    k.normalise(x.data(), y.data(), count, weight.data(), centred ? bias.data() : nullptr, 1e-5f);
    bool right = true;
    for (int i = 0; i < count; i++) {
      double scaled = (x[i] - mean) / std::sqrt(squares + 1e-5) * weight[i];
      right &= near(y[i], scaled + centred * bias[i], 1e-5);
    }
    expect(right, k.name, "norms");
  }

  int pairs = count / 2;
  y = x;
  k.rotate(y.data(), pairs, weight.data(), bias.data());
  bool right = true;
  for (int i = 0; i < pairs; i++) {
    right &= near(y[i], x[i] * weight[i] - x[pairs + i] * bias[i], 1e-5) &&
             near(y[pairs + i], x[pairs + i] * weight[i] + x[i] * bias[i], 1e-5);
  }
  expect(right, k.name, "rotation");

  double total = 0;
  for (float value : x) total += std::exp(double{value});
  expect(near(k.log_sum_exp(x.data(), count), std::log(total), 1e-6), k.name, "log-sum-exp");
  float normaliser = static_cast<float>(std::log(total));
  double mean = 0;
  for (int i = 0; i < count; i++) mean += std::exp(double{x[i]} - normaliser) * (weight[i] - 9.0);
  expect(near(k.expectation(x.data(), count, normaliser, weight.data(), 9), mean, 1e-4), k.name,
         "expectation");
  k.softmax_weights(x.data(), count, 40, 0.25f, y.data());
  double large = 0;
  right = true;
  for (int i = 0; i < count; i++) {
    right &= near(y[i] / std::exp((x[i] - 40.0) / 4), 1, 2e-6), large += x[i] > 3 ? x[i] : 0;
  }
  expect(right && near(k.sum_above(x.data(), count, 3), large, 1e-7), k.name, "sampling weights");
  auto above = std::ranges::find_if(x, [](float value) { return value > 20; });
  expect(k.find_above(x.data(), 0, count, 20) == above - x.begin(), k.name, "finding");
  Arena arena;
  Matrix matrix(arena, 1, count, Format::int8, {});
  std::vector<InputBlock> rounded(divide_up(count, kBlock));
  for (float fault : {NAN, INFINITY, -INFINITY}) {
    y = x;
    int place = generator() % count;
    y[place] = fault;
    expect(std::isnan(k.log_sum_exp(y.data(), count)), k.name, "a fault shows in the log-sum-exp");
    k.quantise(matrix.panels(), y.data(), rounded.data());
    expect(std::isnan(rounded[place / kBlock].scale), k.name, "and in the scale");
  }
}

void check_cells(const Kernels& k, int width) {
  auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  for (float deviation : {1.0f, 200.0f}) {
    std::vector<float> sums = normal(4 * width, deviation), before = normal(width);
    std::vector<float> plain(width), gated(width), memory = before;
    k.recur(sums.data(), width, plain.data(), nullptr);
    k.recur(sums.data(), width, gated.data(), memory.data());
    bool right = true;
    for (int i = 0; i < width; i++) {
      auto sum = [&](int part) { return double{sums[part * width + i]}; };
      double kept = sigmoid(sum(1)) * before[i] + sigmoid(sum(0)) * std::tanh(sum(2));
      right &= near(plain[i], std::tanh(sum(0)), 1e-6) && near(memory[i], kept, 1e-6) &&
               near(gated[i], sigmoid(sum(3)) * std::tanh(kept), 1e-6);
    }
    expect(right, k.name, "recurrent cells");
    sums[0] = NAN;
    k.recur(sums.data(), width, gated.data(), memory.data());
    expect(std::isnan(gated[0]), k.name, "a cell passes NaN on");
  }
}

void check_selection() {
  std::vector<float> values = normal(1000);
  for (float& value : values) value = value < -1 ? -INFINITY : std::round(value * 8);
  std::vector<int> order;
  for (int i = 0; i < 1000; i++) {
    if (values[i] > -INFINITY) order.push_back(i);
  }
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  for (size_t count : {2000, 100, 1, 0}) {
    order.resize(std::min(count, order.size()));
    std::vector<int> found(count);
    keep_highest(values, found);
    expect(found == order, "any", "the highest values, in order");
  }
}

void check_thread_pool() {
  for (int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    bool once = true;
    for (int round = 0; round < 3000; round++) {
      std::vector<std::atomic<int>> runs(round % 23);
      pool.for_each(round % 23, [&](int task, int thread) { runs[task] += thread < threads; });
      once &= std::ranges::all_of(runs, [](int count) { return count == 1; });
    }
    expect(once, "any", "each task runs once");
  }
}

// Any bits are a block, if its scales are sensible. Python's tests hold `unpack` to the file's
// values.
void check_gguf(const Kernels& k, Format format, int rows, int outputs) {
  auto [in_block, block_bytes] = stored_unit(format);
  int inputs = 3 * in_block, runs = inputs / kRun, stride = round_up(outputs, kPanel);
  std::vector<uint8_t> file(3 * outputs * block_bytes);
  for (uint8_t& byte : file) byte = static_cast<uint8_t>(generator());
  for (size_t at = 0; at < file.size(); at += block_bytes) {
    uint8_t* scales = &file[format == Format::q6_k ? at + block_bytes - 2 : at];
    scales[1] = (scales[1] & 0x87) | 0x10;
    if (format == Format::q4_k || format == Format::q5_k) scales[3] = 0x18;
  }
  Arena arena;
  Matrix matrix(arena, outputs, inputs, format, {}, {});
  std::vector<StoredRow> stored(stride);
  for (int o = 0; o < outputs; o++) stored[o] = {&file[3 * o * block_bytes], format, 1};
  for (int p = 0; p < matrix.panel_count(); p++)
    k.pack(matrix.panels(), p, &stored[p * kPanel], 0, inputs);

  std::vector<float> x = normal(rows * inputs), y(rows * stride), alone = y, weights(inputs);
  std::vector<InputRun> rounded(rows * runs);
  for (int r = 0; r < rows; r++) k.quantise(matrix.panels(), &x[r * inputs], &rounded[r * runs]);
  std::vector<double> seen;
  for (const InputRun& run : rounded) {
    for (int8_t value : run.values) seen.push_back(value * double{run.scale});
  }
  expect(close(x, seen, 2e-4), k.name, "quantising in runs keeps the inputs");
  Matmul job{matrix.panels(), nullptr,      Activation::none, false,         false,
             rounded.data(),  size_t(runs), y.data(),         size_t(stride)};
  k.quantised_matmul(job, {0, rows, 0, matrix.panel_count(), 1});
  job.y = alone.data();
  for (int r = 0; r < rows; r++) k.quantised_matmul(job, {r, 1, 0, matrix.panel_count(), 1});
  expect(y == alone, k.name,
         "a row's product with GGUF's blocks does not depend on its neighbours");
  bool right = true;
  for (int o = 0; o < outputs; o++) {
    k.unpack(matrix.panels(), o, weights.data());
    for (int r = 0; r < rows; r++) {
      double sum = 0;
      for (int i = 0; i < inputs; i++) sum += weights[i] * seen[r * inputs + i];
      right &= near(y[r * stride + o], sum, 1e-4);
    }
  }
  expect(right, k.name, "the product with GGUF's blocks");
}

void check_filter(const Kernels& k, int channels) {
  constexpr int kRows = 5, kTaps = 4;
  size_t stride = channels;
  std::vector<float> all = normal((kTaps - 1 + kRows) * channels),
                     weights = normal(kTaps * channels);
  std::vector<float> x(all.end() - kRows * channels, all.end()), after((kTaps - 1) * channels);
  k.filter({x.data(), nullptr, nullptr, stride, kRows, channels, kTaps, Activation::silu,
            weights.data(), nullptr, all.data(), after.data(), stride});
  bool right = std::equal(after.rbegin(), after.rend(), all.rbegin());
  for (int at = 0; at < kRows * channels; at++) {
    double sum = 0;
    for (int t = 0; t < kTaps; t++)
      sum += weights[t * channels + at % channels] * all[at + t * channels];
    right &= near(x[at], activated(Activation::silu, sum), 1e-5);
  }
  expect(right, k.name, "a short convolution");
}

void check_delta_rule(const Kernels& k, int key_width, int value_width) {
  constexpr int kRows = 4;
  size_t stride = 2 * key_width + value_width;
  std::vector<float> given = normal(kRows * stride, 0.3f), x = given;
  std::vector<float> state(key_width * round_up(value_width, kPanel));
  const float decays[kRows] = {0.9f, 0.5f, 1, 0.7f}, strengths[kRows] = {1, 0.3f, 0.8f, 0.5f};
  k.delta_rule({&x[0], &x[key_width], &x[2 * key_width], stride, decays, strengths, 1, kRows,
                key_width, value_width, state.data(), state.data()});
  bool right = true;
  for (int v = 0; v < value_width; v++) {
    std::vector<double> memory(key_width);
    for (int r = 0; r < kRows; r++) {
      const float *query = &given[r * stride], *key = query + key_width;
      double error = key[key_width + v], recalled = 0;
      for (int i = 0; i < key_width; i++) error -= (memory[i] *= decays[r]) * key[i];
      for (int i = 0; i < key_width; i++)
        recalled += (memory[i] += strengths[r] * error * key[i]) * query[i];
      right &= near(x[r * stride + 2 * key_width + v], recalled, 1e-5);
    }
  }
  expect(right, k.name, "the gated delta rule");
}

}  // namespace

int main() {
  for (const Kernels& k : available_kernels()) {
    std::printf("checking %s\n", k.name);
    int variant = 0;
    for (Format format :
         {Format::float32, Format::float16, Format::bfloat16, Format::int8, Format::int4}) {
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
        for (int outputs : {1, 21, 32, 107}) {
          for (int inputs : {1, 7, 64, 203, 1088}) {
            check_matmul(k, format, rows, outputs, inputs, variant++);
          }
        }
      }
    }
    for (Format format :
         {Format::q4_0, Format::q5_0, Format::q8_0, Format::q4_k, Format::q5_k, Format::q6_k}) {
      for (int rows : {1, 2, 3, 5, 8, 13}) check_gguf(k, format, rows, 21 + 43 * (rows % 3));
    }
    for (int width : {1, 16, 21}) check_filter(k, width), check_delta_rule(k, width + 2, width);
    check_extremes(k, Format::int8), check_extremes(k, Format::int4);
    for (int width : {2, 10, 24, 64, 88}) {
      for (int length : {1, 16, 17, 150}) {
        for (int count : {1, 3, 11}) {
          for (bool half : {false, true}) {
            for (int window : {0, 21}) check_attention(k, width, length, count, half, window);
          }
        }
      }
    }
    for (int count : {1, 7, 8, 65, 5000}) check_rows(k, count);
    for (int width : {1, 7, 8, 203}) check_cells(k, width);
  }
  check_selection();
  check_thread_pool();
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
