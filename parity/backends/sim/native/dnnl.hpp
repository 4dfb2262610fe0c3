// Paddle 2.6 keeps a oneDNN descriptor in every tensor, but ships without oneDNN's headers. This stands in for them,
// so that a tensor has the same size here as there.
#pragma once

#include <memory>

namespace dnnl {

struct engine {};
struct stream {};
struct memory {
  enum class format_tag { undef };
  enum class data_type { undef };
  struct desc {
    std::shared_ptr<void> handle;
  };
};

}  // namespace dnnl
