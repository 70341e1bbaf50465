#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nextok::ngram {

using Id = uint32_t;  // of a token, or of an n-gram among those of its order

constexpr Id kUnknown = 0, kStart = 1, kEnd = 2;
constexpr Id kNone = UINT32_MAX;

// What a text is cut into. Spaces are the six of ASCII.
enum class Unit { word, character, nonspace_character };

class Vocabulary {
 public:
  Id size() const { return Id(tokens_.size()); }
  const std::vector<std::string>& tokens() const { return tokens_; }
  Id find(std::string_view token) const { return slots_[slot(token)]; }  // kNone if it is absent
  Id add(std::string_view token);                                        // its id, new or old

  // Appends the ids of a UTF-8 text, and perhaps each one's first and last + 1 character.
  void encode(std::string_view text, Unit unit, std::vector<Id>& ids,
              std::vector<std::pair<size_t, size_t>>* spans = nullptr) const;

  // Adds a text's tokens, and counts them by id.
  void learn(std::string_view text, Unit unit, std::vector<int64_t>& counts);

 private:
  size_t slot(std::string_view token) const;

  std::vector<std::string> tokens_;
  std::vector<Id> slots_ = std::vector<Id>(16, kNone);  // a power of two, at most half full
};

}  // namespace nextok::ngram
