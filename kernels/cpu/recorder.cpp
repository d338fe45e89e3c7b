#include "cpu/recorder.h"

#include <stdexcept>

namespace ktray {
namespace {

thread_local std::vector<std::function<void()>>* recording = nullptr;

}  // namespace

void submit(std::function<void()> step) {
  if (recording) {
    recording->push_back(std::move(step));
  } else {
    step();
  }
}

void Program::start_recording() {
  if (recording) throw std::logic_error("this thread is already recording a program");
  recording = &steps_;
}

void Program::stop_recording() { recording = nullptr; }

void Program::replay() const {
  for (const auto& step : steps_) step();
}

}  // namespace ktray
