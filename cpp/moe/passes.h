#pragma once

#include "moe/layer.h"

namespace kt {

// Layer::forward and Layer::backward, on checked arguments.
void run_forward(const Layer& layer, Runtime::Lease& lease, const Inputs& inputs, const View& output,
                 const Saved& saved);
void run_backward(const Layer& layer, Runtime::Lease& lease, const Inputs& inputs, const Saved& saved,
                  const View& grad_output, Rule rule, const Gradients& gradients);

}  // namespace kt
