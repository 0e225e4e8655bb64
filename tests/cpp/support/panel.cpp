#include "support/panel.h"

namespace kt::test {

Values product_of(const Values& a, const Values& b, Index depth) {
  const Index rows = std::ssize(a) / depth;
  const Index width = std::ssize(b) / depth;
  Values c(rows * width);
  for (Index i = 0; i < rows * depth; ++i) {
    for (Index n = 0; n < width; ++n) c[i / depth * width + n] += a[i] * b[i % depth * width + n];
  }
  return c;
}

}  // namespace kt::test
