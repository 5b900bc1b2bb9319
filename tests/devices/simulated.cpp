// A PrivateUse1 device in host memory: plain tensors, real values, a real autograd worker thread.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
using namespace at;

// Python reads and sets these.
bool no_float64 = false;
int64_t synchronisations = 0;

namespace {
const Device DEV(kPrivateUse1, 0);
thread_local int inside_kernel = 0;

struct Kernel {
  Kernel() { ++inside_kernel; }

  ~Kernel() { --inside_kernel; }
};

struct Alloc : Allocator {
  DataPtr allocate(size_t n) override {
    void* p = n ? c10::alloc_cpu(n) : nullptr;
    return {p, p, &c10::free_cpu, DEV};
  }

  void copy_data(void* d, const void* s, size_t n) const override { memcpy(d, s, n); }
} alloc;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kPrivateUse1> {
  Device exchangeDevice(Device) const override { return DEV; }

  Device getDevice() const override { return DEV; }

  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, DEV); }

  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, DEV); }

  Stream exchangeStream(Stream) const noexcept override { return Stream(Stream::DEFAULT, DEV); }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}

  void block(void*, const Stream&) const override {}

  void recordDataPtrOnStream(const DataPtr&, const Stream&) const override {}
};

void grow(const Storage& s, size_t n) {
  auto p = alloc.allocate(n);
  if (s.nbytes() && n) memcpy(p.get(), s.data(), std::min(n, s.nbytes()));
  s.set_data_ptr_noswap(std::move(p));
  s.set_nbytes(n);
}

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  void resizePrivateUse1Bytes(const Storage& s, size_t n) const override { grow(s, n); }
};

const bool registered =
    (c10::SetAllocator(kPrivateUse1, &alloc), RegisterPrivateUse1HooksInterface(new Hooks), true);

ScalarType checked(std::optional<ScalarType> d) {
  auto t = c10::dtype_or_default(d);
  TORCH_CHECK_TYPE(!no_float64 || (t != kDouble && t != kComplexDouble),
                   "This device has no float64");
  return t;
}

const DispatchKeySet KEYS(DispatchKey::PrivateUse1);

Tensor empty_(IntArrayRef n, std::optional<ScalarType> d, std::optional<Layout>,
              std::optional<Device>, std::optional<bool>, std::optional<MemoryFormat> f) {
  return at::detail::empty_generic(n, &alloc, KEYS, checked(d), f);
}

Tensor strided_(IntArrayRef n, IntArrayRef s, std::optional<ScalarType> d, std::optional<Layout>,
                std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(n, s, &alloc, KEYS, checked(d));
}

Tensor host(const Tensor& t) {
  if (t.is_cpu()) return t;
  auto h = from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(kCPU));
  h._set_conj(t.is_conj());
  h._set_neg(t.is_neg());
  return h;
}

Tensor copy_from(const Tensor& s, const Tensor& d, bool non_blocking) {
  synchronisations += !inside_kernel && !non_blocking && s.is_cpu() != d.is_cpu();
  if (d.numel()) host(d).copy_(host(s));
  return d;
}

const Tensor& resize(const Tensor& t, IntArrayRef n, std::optional<MemoryFormat> f) {
  if (t.sizes() != n) t.unsafeGetTensorImpl()->set_sizes_contiguous(n);
  if (f) t.unsafeGetTensorImpl()->empty_tensor_restride(*f);
  size_t need =
      at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (need > t.storage().nbytes()) grow(t.storage(), need);
  return t;
}

Tensor copy_resize(const Tensor& s, const Tensor& d) {
  d.resize_(s.sizes());
  return copy_from(s, d, false);
}

Scalar item_(const Tensor& t) {
  synchronisations += !inside_kernel;
  return host(t).item();
}

void fallback(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  bool cpu = false, dev = false,
       exempt = name.rfind("aten::index.", 0) == 0 || name == "aten::index" ||
                name == "aten::_index_put_impl_";
  auto see = [&](const Tensor& t) {
    if (t.defined()) (t.is_cpu() ? cpu : dev) |= !t.is_cpu() || t.dim() > 0;
  };
  for (auto& v : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (v.isTensor())
      see(v.toTensor());
    else if (v.isList())
      for (const auto& e : v.toListRef())
        if (e.isTensor()) see(e.toTensor());
  }
  auto& first = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  TORCH_CHECK(!(cpu && dev) || (exempt && !first.toTensor().is_cpu()),
              "Expected all tensors to be on the same device, in ", name);
  TORCH_CHECK_NOT_IMPLEMENTED(!no_float64 || name != "aten::frexp", "This device has no frexp");
  for (auto waits :
       {"aten::equal", "aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::bincount"})
    synchronisations += name == waits;
  Kernel running;
  native::cpu_fallback(op, stack);
}

// As in cuda/sdp_utils.cpp: the memory-efficient kernel takes half, bfloat16 and float, and
// dropout.
int64_t choice(const Tensor& q, const Tensor&, const Tensor&, const std::optional<Tensor>&, double,
               bool, std::optional<double>, bool gqa) {
  bool fused = !no_float64 && !gqa && q.dim() == 4 && q.scalar_type() != kDouble &&
               globalContext().userEnabledMemEfficientSDP();
  return static_cast<int64_t>(fused ? SDPBackend::efficient_attention : SDPBackend::math);
}
}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choice);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty_);
  m.impl("empty_strided", strided_);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("set_.source_Storage", native::set_);
  m.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_resize);
  m.impl("_local_scalar_dense", item_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}
