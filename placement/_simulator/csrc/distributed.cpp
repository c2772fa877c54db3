// What `collectives.py` cannot make in Python. It is left out where torch has no distributed package.
#include <thread>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "boxed.h"

namespace sim {

// One of torch's kernels that hand a collective to a group's backend. gloo's threads let go of its
// tensors, so they get ones with no Python object: taking the GIL aborts a process that is ending.
struct KeptKernel final : c10::OperatorKernel {
  explicit KeptKernel(c10::SafeKernelFunction kernel) : kernel(std::move(kernel)) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
      replace_tensors(*value, [](const Tensor& tensor) { return tensor.variable_data(); });
    }
    kernel.callBoxed(op, keys, stack);
  }
  c10::SafeKernelFunction kernel;
};

// Puts it under a key that nothing uses, where Python can call it without holding the GIL.
void keep_kernel(std::string name, std::string key, std::string spare_key) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  auto kept = std::make_unique<KeptKernel>(op.getComputedKernelForDispatchKey(c10::parseDispatchKey(key)));
  lasting_library("c10d", c10::parseDispatchKey(spare_key))
      .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kept)));
}

// gloo's own work would hand its callers the CPU's tensors.
struct FinishedWork final : c10d::Work {
  explicit FinishedWork(std::vector<at::Tensor> results) : results(std::move(results)) { finish(); }

  std::vector<at::Tensor> result() override { return results; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results);
    return future;
  }

  std::vector<at::Tensor> results;
};

// gloo's sends and receives never finish unless they are waited for, and just once.
struct BackgroundWork final : c10d::Work {
  static c10::intrusive_ptr<c10d::Work> awaiting(c10::intrusive_ptr<c10d::Work> gloos) {
    auto work = c10::make_intrusive<BackgroundWork>();
    std::thread([work, gloos]() mutable {
      std::exception_ptr error;
      try {
        gloos->wait();
      } catch (...) {
        error = std::current_exception();
      }
      gloos.reset();
      work->finish(error);
    }).detach();
    return work;
  }
};

using Reduction = c10::intrusive_ptr<c10d::ReduceOp>;

// Two of NCCL's reductions are sums in disguise. Gives the plain one, a factor for its inputs, and
// whether it is to be an average.
std::tuple<Reduction, std::optional<at::Tensor>, bool> plain_reduction(Reduction given) {
  auto sum = c10::make_intrusive<c10d::ReduceOp>(c10d::ReduceOp::SUM);
  if (given->op_ == c10d::ReduceOp::AVG) return {sum, std::nullopt, true};
  if (given->op_ != c10d::ReduceOp::PREMUL_SUM) return {given, std::nullopt, false};
  auto factor = static_cast<c10d::NCCLPreMulSumSupplement*>(given->supplement_.get());
  bool is_tensor = factor->tensor_factor.defined();
  return {sum, is_tensor ? factor->tensor_factor : at::scalar_tensor(factor->double_factor, at::kDouble), false};
}

// DistributedDataParallel's timer for CUDA records real events.
struct HostTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    auto first = getTimestamp(start), second = getTimestamp(end);
    return first && second && *first <= *second ? std::optional(*second - *first) : std::nullopt;
  }
};

TORCH_LIBRARY_FRAGMENT(placement_sim, m) {
  m.def("finished_work", [](std::vector<at::Tensor> results) -> c10::intrusive_ptr<c10d::Work> {
    return c10::make_intrusive<FinishedWork>(std::move(results));
  });
  m.def("plain_reduction", plain_reduction);
  m.def("is_bitwise", [](Reduction how) {
    return how->op_ == c10d::ReduceOp::BAND || how->op_ == c10d::ReduceOp::BOR || how->op_ == c10d::ReduceOp::BXOR;
  });
  m.def("keep_kernel", keep_kernel);
  m.def("background_work", BackgroundWork::awaiting);
  m.def("time_ddp_on_the_host", [] {
    auto make = [](c10::Device) { return std::unique_ptr<c10d::Timer>(new HostTimer); };
    c10d::TimerRegistry()->Register(c10::kCUDA, make, c10::REGISTRY_PREFERRED);
  });
}

}  // namespace sim
