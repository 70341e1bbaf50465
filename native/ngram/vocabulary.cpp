#include "ngram/vocabulary.h"

#include <algorithm>
#include <utility>

#include "common.h"

namespace nextok::ngram {
namespace {

bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }
bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }

// Calls visit(start, end) for each unit of a UTF-8 text.
void each_unit(std::string_view text, Unit unit, auto visit) {
  for (auto start = text.begin(), end = start; start != text.end(); start = end) {
    end = start + 1;
    if (unit != Unit::character && is_space(*start)) continue;
    end = unit == Unit::word
              ? std::find_if(end, text.end(), [](char byte) { return is_space(byte); })
              : std::find_if(end, text.end(), starts_character);
    visit(start, end);
  }
}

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
  auto counted = text.begin();
  auto offset = [&](auto place) {
    return characters += std::count_if(std::exchange(counted, place), place, starts_character);
  };
  each_unit(text, unit, [&](auto start, auto end) {
    Id id = find({start, end});
    ids.push_back(id == kNone ? kUnknown : id);
    if (spans) spans->push_back({offset(start), offset(end)});  // braces evaluate in order
  });
}

void Vocabulary::learn(std::string_view text, Unit unit, std::vector<int64_t>& counts) {
  each_unit(text, unit, [&](auto start, auto end) {
    Id id = add({start, end});
    counts.resize(size());
    counts[id]++;
  });
}

}  // namespace nextok::ngram
