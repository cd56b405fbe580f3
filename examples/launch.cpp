// Launches a GEMM artifact through TVM-FFI, with no Python, and checks the result. Build it with build_launch.sh.
//
//     launch BUNDLE/ID/kernel.so DTYPE M N K CLUSTER_M CLUSTER_N SPLIT CLUSTERS BAND STREAM_B
//
// The artifact must have no epilogue, and take a row-major A and a column-major B: out = x @ weight.T.
// Choose it offline: for plan = kernels.plan("linear", x, weight, ...), ID is plan.artifact.id, and the six
// integers are plan.schedule. Unlike the Python loader, this program does not check the file's digest.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <array>
#include <charconv>
#include <iostream>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;

namespace {

constexpr int kScheduleSize = 6;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

int64_t integer(const std::string& text, int32_t least) {
  int32_t value = 0;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least) {
    throw std::runtime_error("'" + text + "' is not a whole number from " + std::to_string(least) + " to 2^31 - 1");
  }
  return value;
}

// Sums of -1, 0 and 1 are exact in any order, so the result can be compared exactly.
std::vector<int> small_integers(int64_t count, std::mt19937& random) {
  std::vector<int> values(count);
  for (int& value : values) value = static_cast<int>(random() % 3) - 1;
  return values;
}

template <typename T>
auto upload(const std::vector<int>& values) {
  std::vector<T> host;
  for (int value : values) host.push_back(T(static_cast<float>(value)));
  void* address = nullptr;
  check(cudaMalloc(&address, host.size() * sizeof(T)));
  std::unique_ptr<void, decltype(&cudaFree)> memory(address, cudaFree);
  check(cudaMemcpy(address, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

// An entry takes (batch, rows, columns), with strides in elements.
struct Matrix {
  void* data;
  std::array<int64_t, 3> shape, strides;

  DLTensor tensor(DLDataType dtype) { return {data, {kDLCUDA, 0}, 3, dtype, shape.data(), strides.data(), 0}; }
};

// Returns how many results are wrong.
template <typename T>
int64_t multiply(const ffi::Function& launch, DLDataType dtype, int64_t m, int64_t n, int64_t k,
                 const ffi::Array<int64_t>& schedule) {
  std::mt19937 random;
  const auto x = small_integers(m * k, random), weight = small_integers(n * k, random);
  const auto x_memory = upload<T>(x), weight_memory = upload<T>(weight);
  const auto out_memory = upload<T>(small_integers(m * n, random));
  Matrix a{x_memory.get(), {1, m, k}, {0, k, 1}};
  Matrix b{weight_memory.get(), {1, k, n}, {0, 1, k}};
  Matrix out{out_memory.get(), {1, m, n}, {0, n, 1}};
  DLTensor tensors[] = {a.tensor(dtype), b.tensor(dtype), out.tensor(dtype)};

  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  // The entry checks the tensors, and throws if they do not suit it. The zeros are byte offsets into out, A and B.
  launch(&tensors[0], &tensors[1], &tensors[2], schedule, static_cast<void*>(stream), 0, 0, 0);
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));

  std::vector<T> found(m * n);
  check(cudaMemcpy(found.data(), out.data, found.size() * sizeof(T), cudaMemcpyDeviceToHost));
  int64_t wrong = 0;
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t column = 0; column < n; ++column) {
      int sum = 0;
      for (int64_t i = 0; i < k; ++i) sum += x[row * k + i] * weight[column * k + i];
      wrong += static_cast<float>(found[row * n + column]) != static_cast<float>(T(static_cast<float>(sum)));
    }
  }
  return wrong;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6 + kScheduleSize) {
    std::cerr << "usage: launch KERNEL.so DTYPE M N K CLUSTER_M CLUSTER_N SPLIT CLUSTERS BAND STREAM_B\n";
    return 2;
  }
  const std::string dtype = argv[2];
  if (dtype != "bfloat16" && dtype != "float16") throw std::runtime_error("DTYPE must be bfloat16 or float16");
  const int64_t m = integer(argv[3], 1), n = integer(argv[4], 1), k = integer(argv[5], 1);
  ffi::Array<int64_t> schedule;
  for (int i = 0; i < kScheduleSize; ++i) schedule.push_back(integer(argv[6 + i], i + 1 < kScheduleSize ? 1 : 0));

  const ffi::Module module = ffi::Module::LoadFromFile(argv[1]);
  const auto launch = module->GetFunction("launch");
  if (!launch.has_value()) throw std::runtime_error(std::string(argv[1]) + " has no entry named launch");

  check(cudaSetDevice(0));
  const int64_t wrong = dtype == "bfloat16" ? multiply<__nv_bfloat16>(*launch, {kDLBfloat, 16, 1}, m, n, k, schedule)
                                            : multiply<__half>(*launch, {kDLFloat, 16, 1}, m, n, k, schedule);
  std::cout << m * n - wrong << " of " << m * n << " results are right\n";
  return wrong ? 1 : 0;
} catch (const ffi::Error& error) {
  std::cerr << "error: " << error.message() << "\n";
  return 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
