// The backend of simulated.py, which says what it models.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <mutex>
#include <set>
using namespace c10;
using at::Tensor;
static const Device SIM(kPrivateUse1, 0), HOST(kCPU);

static bool has_float64 = true, refuses_waits = false;
static auto& fault = *new std::string;  // the operation that failed a device-side assert
static at::CPUGeneratorImpl* own_generator = nullptr;

static auto& pinned = *new std::set<const void*>;
static auto& pinning = *new std::mutex;  // a thread reads ahead
struct Memory : Allocator {
  bool pins;
  explicit Memory(bool p) : pins(p) {}
  DataPtr allocate(size_t n) override {
    void* p = aligned_alloc(64, n / 64 * 64 + 64);
    if (!pins) return {p, p, free, SIM};
    std::lock_guard held(pinning);
    pinned.insert(p);
    return {p, p, [](void* q) { std::lock_guard held(pinning); pinned.erase(q); free(q); }, HOST};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
};
static Memory memory(false), pinned_memory(true);

struct Gen : at::CPUGeneratorImpl {
  uint64_t offset = 0;
  Gen() { label(SIM); }
  void label(Device d) { device_ = d; key_set_ = DispatchKeySet(d.is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1); }
  void set_offset(uint64_t n) override { TORCH_CHECK(n % 4 == 0, "offset must be a multiple of 4"); offset = n; }
  uint64_t get_offset() const override { return offset; }
};
struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* p) const override { std::lock_guard held(pinning); return pinned.count(p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::make_generator<Gen>(); }
};
struct Guard : impl::NoOpDeviceGuardImpl<kPrivateUse1> {
  Device exchangeDevice(Device) const override { return SIM; }
  Device getDevice() const override { return SIM; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, SIM); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, SIM); }
  Stream exchangeStream(Stream) const noexcept override { return Stream(Stream::DEFAULT, SIM); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};
struct Access : TensorImpl { static void set(TensorImpl* t, Device d) { t->*(&Access::device_opt_) = d; } };
static void label(const Storage& storage, Device d) {
  auto* s = storage.unsafeGetStorageImpl();
  s->_mutable_data_ptr_no_checks().unsafe_set_device(d);
  s->set_allocator(d.is_cpu() ? GetCPUAllocator() : &memory);
}
static void label(const Tensor& t, Device d) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(d);
  Access::set(impl, d);
  if (impl->has_storage()) label(impl->storage(), d);
}
template <class F> static void each(const IValue& v, F f) {
  if (v.isTensor()) { if (v.toTensor().defined()) f(v.toTensor()); }
  else if (v.isList()) for (const IValue& x : v.toListRef()) each(x, f);
}
static bool among(const std::string& s, const char* names) { return strstr(names, (" " + s + " ").c_str()); }

static void swap_generators() {
  auto* host = at::check_generator<at::CPUGeneratorImpl>(at::detail::getDefaultCPUGenerator());
  const auto engine = host->engine();
  const auto single = host->next_float_normal_sample();
  const auto twice = host->next_double_normal_sample();
  host->set_engine(own_generator->engine());
  host->set_next_float_normal_sample(own_generator->next_float_normal_sample());
  host->set_next_double_normal_sample(own_generator->next_double_normal_sample());
  own_generator->set_engine(engine);
  own_generator->set_next_float_normal_sample(single);
  own_generator->set_next_double_normal_sample(twice);
}
static bool asserts_on_device(const std::string& name, const std::string& message) {
  const bool checks = among(name, " index _index_put_impl_ index_select index_add_ gather scatter scatter_ scatter_add scatter_add_ nll_loss_forward nll_loss2d_forward binary_cross_entropy ");
  for (const char* words : {"out of bounds", "index out of range", "between 0 and 1"})
    if (checks && message.find(words) != std::string::npos) return true;
  return false;
}

static void run(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const bool copies = name == "copy_";
  const bool indexes = among(name, " index index_put_ _index_put_impl_ _unsafe_index ");
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(DispatchKey::CUDA) || name.find("flash_attention_for_cpu") != std::string::npos || !op.hasKernelForDispatchKey(DispatchKey::CPU), name, " has no CUDA kernel");
  TORCH_CHECK(fault.empty(), "CUDA error: device-side assert triggered, in an earlier ", fault);
  std::vector<Tensor> ours, all;
  std::vector<at::Generator> generators;
  std::vector<Storage> storages;
  bool waits = among(name, " _local_scalar_dense nonzero masked_select _unique _unique2 unique_dim unique_consecutive equal bincount _linalg_eigh _linalg_svd linalg_eig ");
  if (name == "repeat_interleave") waits = stack->back().isNone();
  for (size_t i = 0; i < count; i++) {
    IValue& v = (*stack)[first + i];
    const auto& argument = schema.arguments()[i];
    if (v.isDevice()) v = HOST;
    if (v.isStorage() && v.toStorage().device() == SIM) storages.push_back(v.toStorage());
    if (v.isGenerator() && v.toGenerator().defined()) {
      TORCH_CHECK(!v.toGenerator().device().is_cpu(), "Expected a 'sim' device type for generator but found 'cpu', in ", name);
      generators.push_back(v.toGenerator());
    }
    each(v, [&](const Tensor& t) {
      all.push_back(t);
      const bool is_index = indexes && argument.name() == "indices";
      if (t.is_privateuseone()) {
        ours.push_back(t);
        if (is_index && t.scalar_type() == kBool && !(name != "index" && (*stack)[first + 2].toTensor().is_cpu())) waits = true;
      } else if (is_index) waits = true;  // a blocking copy to the device
      else if (!copies) {
        const bool written = argument.alias_info() && argument.alias_info()->isWrite();
        const bool takes = op.hasTag(at::Tag::pointwise) || name.rfind("_foreach", 0) == 0 || among(name, " fill_ masked_fill_ _index_put_impl_ index_fill_ where floor_divide floor_divide_ ");
        TORCH_CHECK(t.dim() == 0 && !written && takes && !(indexes && i == 0), "Expected all tensors to be on the same device, but ", name, " got `", argument.name(), "` ", t.sizes(), " on cpu and others on sim:0");
      }
    });
  }
  std::string what = name;
  if (copies && ours.size() == 1) {
    what = all[0].is_cpu() ? "to_host" : "to_device";
    waits = !stack->back().toBool() && all[0].numel();
  }
  if (among(name, " mm bmm addmm addmm_ baddbmm mv addmv dot ")) {
    const size_t k = name.find("add") != std::string::npos;
    const Tensor& a = all[k];
    TORCH_CHECK(a.is_floating_point() || a.is_complex(), name, "_cuda not implemented for ", a.scalar_type());
  }
  TORCH_CHECK(!(waits && refuses_waits), "called a synchronizing CUDA operation, ", what);
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded) && generators.empty();
  auto relabel = [&](Device d) {
    if (draws) swap_generators();
    for (auto& t : ours) label(t, d);
    for (auto& s : storages) label(s, d);
    for (auto& g : generators) static_cast<Gen*>(g.unsafeGetGeneratorImpl())->label(d);
  };
  relabel(HOST);
  try {
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const std::exception& error) {
    relabel(SIM);
    if (asserts_on_device(name, error.what())) fault = name;
    throw;
  }
  relabel(SIM);
  if (!copies) for (size_t i = first; i < stack->size(); i++) each((*stack)[i], [](const Tensor& t) {
    label(t, SIM);
    TORCH_CHECK_TYPE(has_float64 || t.scalar_type() != kDouble, "this device has no float64");
  });
}

extern "C" void refuse_waits(bool refuses) { refuses_waits = refuses; }
extern "C" void draw_from(at::CPUGeneratorImpl* generator) { own_generator = generator; }
extern "C" void install(bool float64) {
  has_float64 = float64;
  SetAllocator(kPrivateUse1, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  impl::DeviceGuardImplRegistrar(kPrivateUse1, new Guard);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const auto& id : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(id);
    if (!op || id.name.rfind("aten::", 0)) continue;
    const std::string name = id.name.substr(6);
    if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) && name != "native_group_norm") continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.rfind("_foreach", 0) == 0 || among(name, " copy_ convolution convolution_backward "))
      aten->impl((name + (id.overload_name.empty() ? "" : "." + id.overload_name)).c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
  }
  auto* cast = new torch::Library(torch::Library::IMPL, "_", DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  cast->fallback(torch::CppFunction::makeFallthrough());
}
