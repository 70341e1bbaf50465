#include "ngram/vocabulary.h"

#include <algorithm>

#include "common.h"

namespace nextok::ngram {
namespace {

bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }
bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }

}  // namespace

size_t Vocabulary::slot(std::string_view token) const {
  size_t mask = slots_.size() - 1, at = std::hash<std::string_view>()(token) & mask;
  while (slots_[at] != kNone && tokens_[slots_[at]] != token) at = (at + 1) & mask;
  return at;
}

Id Vocabulary::add(std::string_view token) {
  if (Id known = find(token); known != kNone) return known;
  require(size() < INT32_MAX, "too many tokens");
  if (2 * tokens_.size() >= slots_.size()) {
    slots_ = std::vector<Id>(2 * slots_.size(), kNone);
    for (Id id = 0; id < size(); id++) slots_[slot(tokens_[id])] = id;
  }
  tokens_.emplace_back(token);
  return slots_[slot(token)] = size() - 1;
}

void Vocabulary::encode(std::string_view text, Unit unit, std::vector<Id>& ids,
                        std::vector<std::pair<size_t, size_t>>* spans) const {
  size_t characters = 0;
  for (auto start = text.begin(), end = start; start != text.end(); start = end) {
    end = start + 1;
    if (unit != Unit::character && is_space(*start)) {
      characters++;
      continue;
    }
    while (end != text.end() && !(unit == Unit::word ? is_space(*end) : starts_character(*end))) {
      end++;
    }
    Id id = find({start, end});
    ids.push_back(id == kNone ? kUnknown : id);
    if (spans) {
      size_t first = characters;
      characters += std::count_if(start, end, starts_character);
      spans->emplace_back(first, characters);
    }
  }
}

}  // namespace nextok::ngram
