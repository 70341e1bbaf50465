#pragma once

#include <stdexcept>

namespace nextok {

template <class T>
constexpr T divide_up(T count, T size) {
  return (count + size - 1) / size;
}

template <class T>
constexpr T round_up(T count, T size) {
  return divide_up(count, size) * size;
}

// For everything that arrives from Python: no argument may crash the interpreter.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace nextok
