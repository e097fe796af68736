#include "ops/runtime/profile.h"

#include <ATen/record_function.h>

namespace minite {

ProfileRange::ProfileRange(const char* name) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
    record_->before(name);
  }
}

ProfileRange::~ProfileRange() = default;

}  // namespace minite
