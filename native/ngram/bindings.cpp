// The private module nextok._ngram. Its types are described in _ngram.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "common.h"
#include "gil.h"
#include "ngram/arpa.h"
#include "ngram/trie.h"

namespace nb = nanobind;
using namespace nextok;
using namespace nextok::ngram;

namespace {

using Ids = Array<const Id>;
using Floats = Array<const float>;

auto view(const auto& array) { return std::span(array.data(), array.size()); }
std::string_view text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <class T>
auto to_numpy(std::vector<T>&& values) {
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::ndarray<nb::numpy, T, nb::ndim<1>>(owned->data(), {owned->size()}, owner);
}

// Keeps a trie's arrays alive.
struct OwningTrie : Trie {
  using Arrays = std::vector<std::tuple<Ids, Ids, Floats, Floats>>;

  explicit OwningTrie(const Arrays& arrays) : Trie(views(arrays)), arrays(arrays) {}

  static std::vector<Level> views(const Arrays& arrays) {
    std::vector<Level> levels;
    for (auto& [starts, tokens, logprobs, backoffs] : arrays) {
      levels.push_back({view(starts), view(tokens), view(logprobs), view(backoffs)});
    }
    return levels;
  }

  Arrays arrays;
};

void bind_vocabulary(nb::module_& m) {
  nb::enum_<Unit>(m, "Unit")
      .value("word", Unit::word)
      .value("character", Unit::character)
      .value("nonspace_character", Unit::nonspace_character);
  m.def("count_tokens", [](const nb::iterable& texts, Unit unit) {
    Vocabulary vocabulary;
    std::vector<int64_t> counts;
    for (nb::handle text : texts)
      vocabulary.learn(text_of(nb::cast<nb::bytes>(text)), unit, counts);
    return std::pair(vocabulary.tokens(), std::move(counts));
  });
  nb::class_<Vocabulary>(m, "Vocabulary")
      .def("__init__",
           [](Vocabulary* self, const std::vector<std::string>& tokens) {
             Vocabulary vocabulary;
             for (auto& token : tokens) vocabulary.add(token);
             require(vocabulary.size() == tokens.size(), "a token is listed twice");
             new (self) Vocabulary(std::move(vocabulary));
           })
      .def("tokens", &Vocabulary::tokens)
      .def("split",
           [](const Vocabulary& self, const nb::bytes& text, Unit unit) {
             std::pair<std::vector<Id>, std::vector<std::pair<size_t, size_t>>> result;
             self.encode(text_of(text), unit, result.first, &result.second);
             return result;
           })
      .def("encode_lines", [](const Vocabulary& self, const nb::bytes& bytes, Unit unit) {
        std::vector<Id> ids;
        std::vector<int64_t> ends;
        ids.reserve(bytes.size() / 4);
        for (std::string_view text = text_of(bytes); !text.empty();) {
          size_t length = std::min(text.find('\n'), text.size());
          self.encode(text.substr(0, length), unit, ids);
          ends.push_back(ids.size());
          text.remove_prefix(std::min(length + 1, text.size()));
        }
        return std::pair(to_numpy(std::move(ids)), to_numpy(std::move(ends)));
      });
}

void bind_trie(nb::module_& m) {
  nb::exception<Damaged>(m, "DamagedError");
  nb::class_<OwningTrie>(m, "Trie")
      .def(nb::init<const OwningTrie::Arrays&>())
      .def("find",
           [](const OwningTrie& self, const Array<const Id, 2>& ngrams) {
             std::vector<Id> indices(ngrams.shape(0));
             for (size_t i = 0, order = ngrams.shape(1); i < indices.size(); i++) {
               indices[i] = self.find(view(ngrams).subspan(i * order, order));
             }
             return to_numpy(std::move(indices));
           })
      .def("predict",
           [](const OwningTrie& self, const std::vector<Id>& history,
              const Writable<float>& logprobs) { self.predict(history, view(logprobs)); })
      .def("score",
           [](const OwningTrie& self, const std::vector<Id>& tokens) { return self.score(tokens); })
      .def(
          "score_sentences",
          [](const OwningTrie& self, const Ids& tokens, const Array<const int64_t>& ends, bool bos,
             bool eos) {
            auto [logprobs, counts, unknowns] =
                self.score_sentences(view(tokens), view(ends), bos, eos);
            return std::tuple(std::move(logprobs), std::move(counts), std::move(unknowns));
          },
          Unlocked());
}

void bind_arpa(nb::module_& m) {
  m.def("parse_entries", [](const nb::bytes& text, size_t order, Vocabulary& vocabulary,
                            int64_t line) {
    Entries entries;
    std::string_view rest = parse_entries(text_of(text), order, vocabulary, line, entries);
    std::tuple arrays(to_numpy(std::move(entries.tokens)), to_numpy(std::move(entries.logprobs)),
                      to_numpy(std::move(entries.backoffs)), to_numpy(std::move(entries.lines)));
    return std::tuple(std::move(arrays), nb::bytes(rest.data(), rest.size()), line);
  });
  m.def("format_entries", [](const Vocabulary& vocabulary, const Array<const Id, 2>& ngrams,
                             const Floats& logprobs, const Floats& backoffs) {
    std::string text;
    {
      GilRelease unlocked;
      text =
          format_entries(vocabulary, ngrams.shape(1), view(ngrams), view(logprobs), view(backoffs));
    }
    return nb::bytes(text.data(), text.size());
  });
}

}  // namespace

NB_MODULE(_ngram, m) {
  nb::set_leak_warnings(false);  // a model may rightly live until the interpreter ends
  m.attr("NONE") = kNone;
  bind_vocabulary(m);
  bind_trie(m);
  bind_arpa(m);
}
