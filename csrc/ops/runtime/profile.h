// Named ranges for torch's profiler. With the profiler off, one costs a thread-local look-up.
#pragma once

#include <memory>

namespace at {
struct RecordFunction;
}

namespace minite {

class ProfileRange {
 public:
  explicit ProfileRange(const char* name);
  ProfileRange(const ProfileRange&) = delete;
  ProfileRange& operator=(const ProfileRange&) = delete;
  ~ProfileRange();

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace minite
