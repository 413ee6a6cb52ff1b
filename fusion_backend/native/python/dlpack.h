// The part of the DLPack 1.x ABI through which tensors pass to and from torch.
#pragma once

#include <cstdint>

namespace fusion::dlpack {

constexpr int32_t kCpu = 1;
enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct Version {
  uint32_t major, minor;
};

struct Type {
  uint8_t code, bits;
  uint16_t lanes;
  bool operator==(const Type&) const = default;
};

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  Type type;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// What a capsule named "dltensor" holds.
struct Managed {
  Tensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct ManagedVersioned {
  Version version;
  void* context;
  void (*deleter)(ManagedVersioned*);
  uint64_t flags;
  Tensor tensor;
};

// What a capsule named "dlpack_exchange_api" holds. A function that fails sets a Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  void* export_managed;
  int (*import_managed)(ManagedVersioned* tensor, void** object);
  int (*view)(void* object, Tensor* tensor);
};

}  // namespace fusion::dlpack
