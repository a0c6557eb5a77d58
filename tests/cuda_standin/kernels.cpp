// Every "cuda" operation is the CPU's kernel on the same memory, after the checks that CUDA's would make.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>
#include <unordered_map>

#include "devices.h"

namespace standin {

using at::Tensor;
using Names = std::set<std::string>;

// Their results decide what the host does next.
const Names kReadsOnHost{"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"};
// These take tensors of several devices.
const Names kCrossesDevices{"aten::copy_", "aten::index", "aten::index_put_", "aten::_index_put_impl_"};
// These touch no element, and their CPU kernels serve any device.
const Names kMetadataOnly{"aten::as_strided",     "aten::view",         "aten::_reshape_alias",
                          "aten::unfold",         "aten::view_as_real", "aten::view_as_complex",
                          "aten::set_",           "aten::resize_",      "aten::is_set_to",
                          "aten::_efficientzerotensor"};

// Keeps a storage alive for a tensor of another device. What a CPU kernel has allocated becomes a block of that one.
struct Owner {
  Owner(Storage kept, Device device) : storage(std::move(kept)), block(device.is_cuda() ? storage.data() : nullptr) {
    races.allocate(block, storage.nbytes(), device.index());
  }
  ~Owner() {
    if (block) races.free(block);
  }
  Storage storage;
  const void* block;
};

// The same memory, said to be on `device`.
Tensor relabelled(const Tensor& tensor, Device device) {
  auto* owner = new Owner(tensor.storage(), device);
  DataPtr memory(owner->storage.mutable_data(), owner, [](void* kept) { delete static_cast<Owner*>(kept); }, device);
  Allocator* source = device.is_cpu() ? GetCPUAllocator() : &allocator;
  Storage storage(Storage::use_byte_size_t(), owner->storage.nbytes(), std::move(memory), source, /*resizable=*/true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// Replaces each tensor within an argument or a result.
template <typename Replace>
void replace_tensors(IValue& value, Replace replace) {
  if (value.isTensor()) {
    value = replace(value.toTensor());
  } else if (value.isTensorList()) {
    List<Tensor> list;
    for (auto& each : value.toTensorVector()) list.push_back(replace(each));
    value = list;
  } else if (value.isOptionalTensorList()) {
    List<std::optional<Tensor>> list;
    for (auto& each : value.toOptionalTensorVector()) list.push_back(each ? std::optional(replace(*each)) : each);
    value = list;
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); index++) {
      IValue each = list.get(index);
      replace_tensors(each, replace);
      list.set(index, each);
    }
    value = list;
  }
}

void note_tensor_use(const std::string& operation, const Tensor& tensor, bool writes) {
  if (tensor.numel() == 0 || !tensor.storage().data()) return;
  auto* first = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
  size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  races.use(operation.c_str(), first, size, writes);
}

// One operation: its arguments go to the CPU, and its results come back.
class Call {
 public:
  explicit Call(const std::string& name) : name_(name), crosses_devices_(kCrossesDevices.count(name)) {}

  Device device() const { return cuda_device(device_); }

  void argument_to_host(IValue& value, bool is_written) {
    if (value.isDevice()) {
      device_ = cuda_device(value.toDevice());
      value = Device(kCPU);
    } else {
      replace_tensors(value, [&](const Tensor& each) { return to_host(each, is_written); });
    }
  }

  // An `out=` argument may have been resized.
  void follow_resizes() {
    for (auto& [on_device, on_host] : twins_) {
      bool same_memory = on_device.storage().data() == on_host.storage().data();
      if (same_memory && on_device.sizes() == on_host.sizes() && on_device.strides() == on_host.strides()) continue;
      auto* impl = on_device.unsafeGetTensorImpl();
      impl->set_storage_keep_dtype(relabelled(on_host.clone(), on_device.device()).storage());
      impl->set_sizes_and_strides(on_host.sizes(), on_host.strides(), 0);
      note_tensor_use(name_, on_device, true);
    }
  }

  Tensor result_to_device(const Tensor& result) {
    if (!result.defined()) return result;
    if (auto known = positions_.find(result.unsafeGetTensorImpl()); known != positions_.end()) {
      return twins_[known->second].first;
    }
    if (name_ == "aten::copy_") return result;
    Tensor on_device = relabelled(result, device());
    note_tensor_use(name_, on_device, true);
    return on_device;
  }

 private:
  Tensor to_host(const Tensor& tensor, bool is_written) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      // CUDA's kernels take a 0-d CPU tensor as a number.
      TORCH_CHECK(crosses_devices_ || (tensor.dim() == 0 && !is_written),
                  "Expected all tensors to be on the same device, but found cuda and cpu in ", name_);
      return tensor;
    }
    if (!device_) device_ = tensor.device();
    TORCH_CHECK(crosses_devices_ || *device_ == tensor.device(), "Expected all tensors to be on the same device, ",
                "but found ", *device_, " and ", tensor.device(), " in ", name_);
    note_tensor_use(name_, tensor, is_written);
    auto [position, is_new] = positions_.emplace(tensor.unsafeGetTensorImpl(), twins_.size());
    size_t index = position->second;
    if (is_new) {
      twins_.emplace_back(tensor, relabelled(tensor, kCPU));
      positions_.emplace(twins_.back().second.unsafeGetTensorImpl(), index);
    }
    return twins_[index].second;
  }

  const std::string& name_;
  const bool crosses_devices_;
  std::optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> twins_;  // On the device, and on the host.
  std::unordered_map<TensorImpl*, size_t> positions_;  // Of either twin.
};

// The CPU's norm layers take fp32 weights with a 16-bit input. CUDA's do not.
void check_norm_weight(const Tensor& input, const IValue& weight) {
  if (!weight.isTensor() || !weight.toTensor().defined()) return;
  auto found = weight.toTensor().scalar_type();
  TORCH_CHECK(found == input.scalar_type(), "expected scalar type ", input.scalar_type(), " but found ", found);
}

// Returns whether the copy is a download that the host does not wait for.
bool report_copy(const Tensor& destination, const Tensor& source, bool non_blocking, Stream stream) {
  if (destination.is_cpu() == source.is_cpu() || destination.numel() == 0) return false;
  const char* what = destination.is_cpu() ? "download" : "upload";
  non_blocking ? report(what) : wait_for_stream(stream, what);
  return non_blocking && destination.is_cpu();
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const auto& formals = op.schema().arguments();
  IValue* arguments = stack->data() + stack->size() - formals.size();

  if (name == "aten::native_layer_norm") check_norm_weight(arguments[0].toTensor(), arguments[2]);
  if (name == "aten::native_group_norm") check_norm_weight(arguments[0].toTensor(), arguments[1]);
  auto copied = name == "aten::copy_" ? std::vector(arguments, arguments + 3) : std::vector<IValue>();

  Call call(name);
  for (size_t index = 0; index < formals.size(); index++) {
    const auto* alias = formals[index].alias_info();
    // A collective writes its first argument, although its schema does not say so.
    bool is_written = (alias && alias->isWrite()) || (index == 0 && name.starts_with("c10d::") && name.ends_with("_"));
    call.argument_to_host(arguments[index], is_written);
  }
  Stream stream = current_stream(call.device().index());
  if (kReadsOnHost.count(name)) wait_for_stream(stream, name.c_str());
  bool arrives_late =
      !copied.empty() && report_copy(copied[0].toTensor(), copied[1].toTensor(), copied[2].toBool(), stream);
  {
    impl::ExcludeDispatchKeyGuard done_already(autocast_dispatch_keyset | autograd_dispatch_keyset_with_ADInplaceOrView);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  call.follow_resizes();
  for (size_t index = stack->size() - op.schema().returns().size(); index < stack->size(); index++) {
    replace_tensors((*stack)[index], [&](const Tensor& each) { return call.result_to_device(each); });
  }
  if (arrives_late) delay_arrival(stack->back().toTensor());
}

void run_as_it_is(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard guard(cuda_device(device));
  return at::detail::empty_generic(sizes, &allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(cuda_device(device));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, dtype_or_default(dtype));
}

void record_stream(Tensor& tensor, Stream stream) { races.record_stream(tensor.storage().data(), stream); }

// Gives CUDA every operation of the namespace that the CPU has a kernel for. `c10d` makes gloo serve as NCCL.
void register_kernels(const std::string& space) {
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp(name);
    if (!name.name.starts_with(space + "::") || !op || !op->hasSchema()) continue;
    auto full = name.name + (name.overload_name.empty() ? "" : "." + name.overload_name);
    if (full == "aten::empty.memory_format") {
      library->impl(full.c_str(), empty);
    } else if (full == "aten::empty_strided") {
      library->impl(full.c_str(), empty_strided);
    } else if (full == "aten::record_stream") {
      library->impl(full.c_str(), record_stream);
    } else if (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_") {
      library->impl(full.c_str(), kMetadataOnly.count(name.name)
                                      ? torch::CppFunction::makeFromBoxedFunction<&run_as_it_is>()
                                      : torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

// For Python, through ctypes.

extern "C" void install() {
  struct : WarningHandler {
    void process(const Warning&) override {}
  } silence;  // It replaces c10d's own CUDA kernels on purpose.
  WarningUtils::WarningHandlerGuard guard(&silence);
  SetAllocator(kCUDA, &allocator);
  register_kernels("aten");
  register_kernels("c10d");
}

extern "C" void listen_with(void (*callback)(const char*, bool)) { listener = callback; }

extern "C" void synchronize(int device) { Guard().synchronizeDevice(device); }

extern "C" void note_use(const void* memory, bool writes) { races.use("a raw kernel", memory, std::nullopt, writes); }

extern "C" void pin(const void* memory, size_t size) { races.pin(memory, size, current_device); }

extern "C" void unpin(const void* memory) { races.unpin(memory); }

// The place after the last device is the pinned memory.
extern "C" size_t held_bytes(int place) { return races.held[place]; }

extern "C" size_t peak_bytes(int place) { return races.peak[place]; }

extern "C" void reset_peak(int place) { races.peak[place] = races.held[place]; }

// The text lasts until the next call.
extern "C" const char* take_hazards() {
  static std::string taken;
  taken = races.take_hazards();
  return taken.c_str();
}

// A negative `id` only asks.
extern "C" int exchange_stream(int device, int id) {
  int before = current_stream_ids[device];
  if (id >= 0) current_stream_ids[device] = id;
  return before;
}

// A negative index only asks.
extern "C" int exchange_device(int index) {
  int before = current_device;
  if (index >= 0) current_device = index;
  return before;
}

}  // namespace standin
