// Copies to, from and between devices, with CUDA's rules for when the host waits.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "memory.h"
#include "streams.h"

namespace sim {

// A CPU tensor over the same bytes. It owns no Python object, so dropping it never takes the GIL.
inline at::Tensor host_alias(const at::Tensor& tensor) {
  Bytes bytes;
  {
    Lock lock(state_mutex);
    if (auto block = block_holding(tensor.data_ptr())) bytes = block->bytes;
  }
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                             [bytes](void*) {}, at::TensorOptions(tensor.dtype()), c10::kCPU);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Keeps autograd and Python modes (which would take the GIL) out of the simulator's own copies.
struct BelowPython {
  c10::InferenceMode no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
};

inline at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  start_or_refuse_fork();
  // Checked now, since the copy itself may be made much later.
  TORCH_CHECK(at::infer_size_dimvector(to.sizes(), from.sizes()) == to.sizes(), "output with shape ",
              to.sizes(), " doesn't match the broadcast shape ", at::infer_size(to.sizes(), from.sizes()));
  if (to.numel() == 0) return to;
  bool up = from.is_cpu(), down = to.is_cpu(), local = from.device() == to.device();
  if (local) at::assert_no_partial_overlap(to, from);
  at::assert_no_internal_overlap(to);
  bool late = local || (non_blocking && (up || (down && is_pinned(to.data_ptr()))));
  if (!late && (up || down)) note_wait(/*is_for_a_stream=*/!non_blocking);
  if (!local) note(up ? kUp : down ? kDown : kAcross, to.nbytes());

  BelowPython below_python;
  Queue& queue = current_queue((up ? to : from).device());
  auto source = host_alias(from), destination = host_alias(to);
  if (late) {
    // A driver stages pageable memory before it returns, and reads pinned memory later.
    if (up && !is_pinned(from.data_ptr())) source = source.clone();
    queue.push([source, destination] {
      BelowPython below_python;
      destination.copy_(source);
    });
    return to;
  }
  queue.drain();
  if (!down) current_queue(to.device()).drain();
  destination.copy_(source);
  return to;
}

inline at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (from._is_zerotensor()) return to.zero_();
  if (!to.is_same(from)) copy_from(from, to, non_blocking);
  return to;
}

inline at::Scalar read_scalar(const at::Tensor& tensor) { return tensor.cpu().item(); }

}  // namespace sim
