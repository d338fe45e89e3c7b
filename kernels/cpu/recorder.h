// The CPU's counterpart of a CUDA graph: kernel calls recorded once and replayed without Python.
#pragma once

#include <functional>
#include <vector>

namespace ktray {

// Runs `step` now, or appends it to the program that this thread is recording. A step must not need the GIL.
void submit(std::function<void()> step);

class Program {
 public:
  // Between these two calls, the calling thread's submit() adds to this program.
  void start_recording();
  void stop_recording();

  // An exception from a step ends the replay and reaches the caller.
  void replay() const;

 private:
  std::vector<std::function<void()>> steps_;
};

}  // namespace ktray
