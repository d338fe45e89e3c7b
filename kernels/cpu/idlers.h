// Keeps cores from halting in the short gaps when two pools hand them to each other.
#pragma once

#include <memory>
#include <vector>

namespace ktray {

// A halted core is slow to wake, above all in a virtual machine, whose host gives it away. So each core gets a thread
// of the idle scheduling class, which gives way at once to any other thread of its control group.
class Idlers {
 public:
  explicit Idlers(const std::vector<int>& cpus);
  ~Idlers();

  // They spin from now until a few milliseconds have passed without another call.
  void stir();

 private:
  struct State;
  static void idle(std::shared_ptr<State> state, int cpu);

  const std::shared_ptr<State> state_;
};

}  // namespace ktray
