// Reads weights into packed matrices. It is native so that it runs while
// Python, holding the GIL, is busy with imports and the tokenizer.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <variant>
#include <vector>

#include "matrix.h"

namespace nextok {

struct Buffer {
  std::shared_ptr<const std::byte> data;
  size_t size;
};

// A matrix in a file, or in memory. Strides are in elements, or in GGUF's blocks.
struct Stored {
  std::variant<std::filesystem::path, Buffer> source;
  int64_t offset;
  Format format;
  int outputs, inputs;
  int64_t output_stride, input_stride;
  std::vector<float> bias;  // may be empty
  std::vector<int> order;   // the stored row of each output; empty if they follow each other
};

class Loader {
 public:
  // One matrix for several that read the same input: end to end, or for a gate and its values, in
  // turns of 8. It keeps their format unless it is `quantised`, and is empty until the work is
  // done. Call this only before any work begins.
  Matrix add(std::vector<Stored> parts, bool gated, std::optional<Format> quantised,
             std::vector<float> balance);

  // Does up to `most` jobs of about a millisecond, on any number of threads at once, and reports
  // whether any are left to start. Throws if a file cannot be read.
  bool work(size_t most);
  void cancel() { next_ = jobs_.size(); }

 private:
  struct Merged {
    Matrix matrix;
    std::vector<Stored> parts;
    bool gated;
  };
  struct Job {
    size_t merged;
    int first_output, last_output, first_input, last_input;
  };

  void run(const Job& job, std::vector<Scratch<std::byte>>& buffers) const;

  Arena arena_;
  std::vector<Merged> merged_;
  std::vector<Job> jobs_;
  std::atomic<size_t> next_{0};
};

}  // namespace nextok
