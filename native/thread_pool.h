#pragma once

#include <memory>

namespace nextok {

// Runs the hundreds of short parallel loops of a step. The caller works too, and waits for tasks
// rather than for threads, so a worker that is asleep or has lost its core holds nobody up.
// One caller at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls function(task, thread) for each task below `count`. It must not throw. A thread takes a
  // run of neighbouring tasks in order, then helps the others from the far ends of theirs.
  template <class Function>
  void for_each(int count, const Function& function) {
    if (count <= 1 || threads_ == 1) {
      for (int task = 0; task < count; task++) function(task, 0);
      return;
    }
    run(count, &function, [](const void* erased, int task, int thread) {
      (*static_cast<const Function*>(erased))(task, thread);
    });
  }

 private:
  class Crew;
  using Call = void (*)(const void* function, int task, int thread);

  void run(int count, const void* function, Call call);
  void disown_crew_after_fork();

  int threads_;
  std::unique_ptr<Crew> crew_;  // started on first use
};

}  // namespace nextok
