// The private module nextok.engines._native. Its types are described in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "arrays.h"
#include "common.h"
#include "dispatch.h"
#include "gil.h"
#include "loader.h"
#include "recurrent.h"
#include "selection.h"
#include "transformer.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace nextok;

namespace nextok {
void bind_training(nb::module_);  // in training/bindings.cpp
}

namespace {

using Floats = Array<const float>;
using Bytes = Array<const uint8_t>;
using Tokens = std::vector<std::vector<int>>;
using Ints = std::vector<int>;

std::vector<float> copy(const Floats& values) {
  return {values.data(), values.data() + values.size()};
}

template <class T>
std::span<T> all_of(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

// Room for a result for each wanted row.
Rows<float> rows_of(const Writable<float, 2>& array, const auto& batch, int width) {
  require(array.shape(0) == batch.wanted.size() && array.shape(1) == size_t(width),
          "the array for the result has the wrong shape");
  return {array.data(), array.shape(1)};
}

std::span<Scoring::Row> scoring_rows(const Writable<double, 2>& array) {
  require(array.shape(1) * sizeof(double) == sizeof(Scoring::Row),
          "the array for the result has the wrong shape");
  return {reinterpret_cast<Scoring::Row*>(array.data()), array.shape(0)};
}

nb::object to_numpy(const std::vector<float>& values) {
  return nb::ndarray<nb::numpy, const float, nb::ndim<1>>(values.data(), {values.size()}).cast();
}

decltype(Stored::source) source_of(std::variant<Bytes, std::filesystem::path> source) {
  if (auto* path = std::get_if<std::filesystem::path>(&source)) return *path;
  auto array = std::make_shared<Bytes>(std::get<Bytes>(source));  // which keeps its memory alive
  return Buffer{{array, reinterpret_cast<const std::byte*>(array->data())}, array->size()};
}

void bind_layers(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("Q4_0", Format::q4_0)
      .value("Q5_0", Format::q5_0)
      .value("Q8_0", Format::q8_0)
      .value("Q4_K", Format::q4_k)
      .value("Q5_K", Format::q5_k)
      .value("Q6_K", Format::q6_k);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("relu_squared", Activation::relu_squared)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu);
  nb::class_<Matrix>(m, "Matrix")
      .def_prop_ro(
          "packed",
          [](Matrix& self) {
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(self.bytes().data(),
                                                                {self.bytes().size()});
          },
          nb::rv_policy::reference_internal)
      .def("row", &Matrix::row)
      .def("watch", &Matrix::watch)
      .def("input_squares", &Matrix::input_squares)
      .def("weight_squares", &Matrix::weight_squares, Unlocked());
  using Source = std::variant<Bytes, std::filesystem::path>;
  using Pair = std::pair<int64_t, int64_t>;
  nb::class_<Stored>(m, "Stored")
      .def("__init__", [](Stored* self, Source source, int64_t offset, Format format,
                          std::pair<int, int> shape, Pair strides, Floats bias, Ints order) {
        new (self) Stored{source_of(std::move(source)),
                          offset,
                          format,
                          shape.first,
                          shape.second,
                          strides.first,
                          strides.second,
                          copy(bias),
                          std::move(order)};
      });
  nb::class_<Loader>(m, "Loader")
      .def(nb::init<>())
      .def("add", &Loader::add, "parts"_a, "gated"_a, "quantised"_a.none(), "balance"_a)
      .def("work", &Loader::work, Unlocked())
      .def("cancel", &Loader::cancel);
  nb::class_<Norm>(m, "Norm").def("__init__",
                                  [](Norm* self, Floats weight, Floats bias, float epsilon) {
                                    new (self) Norm{copy(weight), copy(bias), epsilon};
                                  });
  nb::class_<Table>(m, "Table").def("__init__", [](Table* self, Floats values) {
    new (self) Table{std::make_shared<const std::vector<float>>(copy(values))};
  });
  using MaybeNorm = std::optional<Norm>;
  using MaybeMatrix = std::optional<Matrix>;
  nb::class_<Heads>(m, "Heads")
      .def(nb::init<int, int, int, float, MaybeNorm, MaybeNorm>(), "queries"_a, "kv"_a, "width"_a,
           "scale"_a, "query_norm"_a.none(), "key_norm"_a.none());
  nb::class_<Attention>(m, "Attention")
      .def(nb::init<Heads, Projection, Matrix, Table, Table, float, int, bool>());
  nb::class_<Filter>(m, "Filter").def(nb::init<int, int, Table, Table>());
  nb::class_<Convolution>(m, "Convolution").def(nb::init<Matrix, Matrix, Filter>());
  nb::class_<LinearAttention>(m, "LinearAttention")
      .def(nb::init<int, int, int, int, bool, Projection, Projection, Matrix, Filter, Table, Table,
                    Norm>());
  nb::class_<CrossAttention>(m, "CrossAttention").def(nb::init<Heads, Matrix, Matrix, Matrix>());
  nb::class_<FeedForward>(m, "FeedForward").def(nb::init<Matrix, Matrix, Activation, bool>());
  nb::class_<Sublayer>(m, "Sublayer")
      .def(nb::init<Body, MaybeNorm, MaybeNorm, MaybeNorm, float, bool>(), "body"_a,
           "pre_norm"_a.none(), "output_norm"_a.none(), "post_norm"_a.none(), "residual_scale"_a,
           "parallel"_a);
  nb::class_<Embedding>(m, "Embedding")
      .def(nb::init<float, Table, MaybeNorm, MaybeMatrix>(), "scale"_a, "positions"_a,
           "norm"_a.none(), "widen"_a.none());
  nb::class_<Stack>(m, "Stack")
      .def(nb::init<Embedding, std::vector<Sublayer>, MaybeNorm>(), "embedding"_a, "sublayers"_a,
           "final_norm"_a.none());
  nb::class_<Head>(m, "Head").def(nb::init<Matrix, float, MaybeMatrix, Activation, MaybeNorm>(),
                                  "output"_a, "scale"_a, "transform"_a.none(), "activation"_a,
                                  "norm"_a.none());
}

void bind_transformer(nb::module_& m) {
  nb::class_<Sequence>(m, "Sequence")
      .def(
          "fork",
          [](Sequence copy, std::optional<int> length) {
            copy.truncate(length.value_or(copy.kv_cache.length));
            return copy;
          },
          "length"_a = nb::none())
      .def("nearest_cut", &Sequence::nearest_cut)
      .def("close", [](Sequence& self) { self = {}; });
  nb::class_<Summary>(m, "Summary")
      .def_ro("normaliser", &Summary::normaliser)
      .def_ro("leaders", &Summary::leaders);
  nb::class_<Observation>(m, "Observation")
      .def_ro("keys", &Observation::keys)
      .def_prop_ro("parts",
                   [](const Observation& self) {
                     nb::dict parts;
                     for (const auto& [name, values] : self.parts) parts[name] = to_numpy(values);
                     return parts;
                   })
      .def_prop_ro("weights", [](const Observation& self) { return to_numpy(self.weights); });

  using Sequences = std::vector<Sequence*>;
  nb::class_<Transformer>(m, "Transformer")
      .def(nb::init<Matrix, std::optional<Stack>, std::optional<Stack>, std::optional<Head>, int,
                    Format, int>(),
           "tokens"_a, "encoder"_a.none(), "decoder"_a.none(), "head"_a.none(), "context_length"_a,
           "kv_format"_a, "threads"_a)
      .def("open", &Transformer::open)
      .def(
          "embed",
          [](Transformer& self, Sequences sequences, Tokens tokens, Ints wanted,
             const Writable<float, 2>& vectors) {
            Batch batch{std::move(sequences), std::move(tokens), std::move(wanted)};
            self.embed(batch, rows_of(vectors, batch, self.width()));
          },
          Unlocked())
      .def(
          "observe",
          [](Transformer& self, Sequence* sequence, Ints tokens, Ints rows, Ints source_rows) {
            Trace trace{std::move(rows), {}}, source{std::move(source_rows), {}};
            self.observe({{sequence}, {std::move(tokens)}, {}}, trace, source);
            return std::pair(std::move(source.observations), std::move(trace.observations));
          },
          Unlocked())
      .def(
          "logit_lens",
          [](Transformer& self, const Array<const float, 2>& vectors,
             const Writable<float, 2>& logits) {
            size_t count = vectors.shape(0), width = self.width();
            size_t padded = round_up(self.vocab_size(), kPanel);
            require(count < INT_MAX && vectors.shape(1) == width && logits.shape(0) == count &&
                        logits.shape(1) == padded,
                    "an array has the wrong shape");
            return self.logit_lens({vectors.data(), width}, static_cast<int>(count),
                                   {logits.data(), padded});
          },
          Unlocked())
      .def(
          "predict",
          [](Transformer& self, Sequences sequences, Tokens tokens, Ints wanted,
             const Writable<float, 2>& logits) {
            Batch batch{std::move(sequences), std::move(tokens), std::move(wanted)};
            return self.predict(batch, rows_of(logits, batch, round_up(self.vocab_size(), kPanel)));
          },
          Unlocked())
      .def(
          "score",
          [](Transformer& self, Sequences sequences, Tokens tokens, Ints wanted, Ints targets,
             const Floats& boundary, bool entropy, const Writable<double, 2>& results) {
            Batch batch{std::move(sequences), std::move(tokens), std::move(wanted)};
            self.score(batch, {targets, all_of(boundary), entropy, scoring_rows(results)});
          },
          Unlocked())
      .def_prop_ro("state_bytes", &Transformer::state_bytes)
      .def_prop_ro("cache_bytes_in_use", &Transformer::cache_bytes_in_use)
      .def_prop_ro("cache_bytes_per_token", &Transformer::cache_bytes_per_token);
}

void bind_recurrent(nb::module_& m) {
  using States = const Writable<float>&;
  nb::class_<Cell>(m, "Cell").def(nb::init<Matrix, Matrix>());
  nb::class_<Recurrent>(m, "Recurrent")
      .def(nb::init<Matrix, std::vector<Cell>, Matrix, bool, int>())
      .def(
          "embed",
          [](Recurrent& self, States states, Tokens tokens, Ints wanted,
             const Writable<float, 2>& vectors) {
            RecurrentBatch batch{all_of(states), std::move(tokens), std::move(wanted)};
            self.embed(batch, rows_of(vectors, batch, self.width()));
          },
          Unlocked())
      .def(
          "predict",
          [](Recurrent& self, States states, Tokens tokens, Ints wanted,
             const Writable<float, 2>& logits) {
            RecurrentBatch batch{all_of(states), std::move(tokens), std::move(wanted)};
            return self.predict(batch, rows_of(logits, batch, round_up(self.vocab_size(), kPanel)));
          },
          Unlocked())
      .def(
          "score",
          [](Recurrent& self, States states, Tokens tokens, Ints wanted, Ints targets,
             const Floats& boundary, bool entropy, const Writable<double, 2>& results) {
            RecurrentBatch batch{all_of(states), std::move(tokens), std::move(wanted)};
            self.score(batch, {targets, all_of(boundary), entropy, scoring_rows(results)});
          },
          Unlocked());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may rightly live until the interpreter ends
  m.attr("PANEL") = kPanel;
  m.attr("UNDOABLE") = kUndoable;
  m.def("instruction_set", [] { return kernels().name; });
  m.def("highest_indices", [](const Floats& values, size_t count) {
    require(values.size() < INT_MAX / 2, "too many values");
    std::vector<int> indices(std::min(count, values.size()));
    keep_highest({values.data(), values.size()}, indices);
    return indices;
  });
  m.def("softmax_weights",
        [](const Floats& scores, float peak, float scale, const Writable<float>& weights) {
          require(scores.size() < INT_MAX / 2 && weights.size() == scores.size(),
                  "an array has the wrong shape");
          kernels().softmax_weights(scores.data(), static_cast<int>(scores.size()), peak, scale,
                                    weights.data());
        });
  m.def(
      "penalise",
      [](const Writable<float>& scores, const Array<const int64_t>& ids, float penalty,
         const Array<const double>& added, double largest) {
        penalise(all_of(scores), all_of(ids), penalty, all_of(added), largest);
      },
      "scores"_a.noconvert(), "ids"_a, "penalty"_a, "added"_a, "largest"_a);
  m.def("draw",
        [](const Floats& weights, double uniform) { return draw(all_of(weights), uniform); });
  m.def("nucleus", [](const Floats& weights, double share, const Writable<int64_t>& indices,
                      const Writable<float>& kept) {
    size_t size = weights.size();
    require(size < INT_MAX / 2 && indices.size() == size && kept.size() == size,
            "an array has the wrong shape");
    return nucleus(all_of(weights), share, indices.data(), kept.data());
  });
  bind_layers(m);
  bind_transformer(m);
  bind_recurrent(m);
  bind_training(m.def_submodule("training"));
}
