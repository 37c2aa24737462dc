// NCCL over Unix sockets, so that torch's real ProcessGroupNCCL runs.
// As in NCCL, a call returns at once and ends later, and one whose peer is gone waits until it is aborted.
#include <cuda_runtime_api.h>
#define __CUDA_FP16_H__  // nccl.h includes these three, which need headers that the wheels lack
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>

#include "host_gpu.h"

namespace {
struct Piece {
  int peer;
  char* data;
  size_t bytes;
};
using Work = std::function<void()>;
struct Aborted {};
std::atomic<int> comms;
std::atomic<uint64_t> calls_made, bytes_given;
std::atomic<int> delay_ms = atoi(getenv("HOST_GPU_DELAY_MS") ?: "0");
enum Network { kWhole, kHangs, kFailsAndHangs, kFailsAndEnds };
std::atomic<Network> network;
void (*observer)(const char* communicator, const char* call);
char complaint[256];
}  // namespace

struct ncclComm {
  int id = comms++, rank, size, device, splits = 0;
  std::string name;
  std::vector<int> sockets;
  std::mutex lock;
  std::condition_variable wake;
  std::deque<Work> queue;
  uint64_t issued = 0;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};

  [[noreturn]] void hang() {
    while (!aborted) usleep(10000);
    throw Aborted{};
  }
  // All at once, so that no order of sends and receives can block.
  void transfer(std::vector<Piece> out, std::vector<Piece> in) {
    for (Piece& sent : out)
      if (sent.peer == rank)
        for (Piece& got : in)
          if (got.peer == rank && got.bytes) {
            memmove(got.data, sent.data, sent.bytes), got.bytes = sent.bytes = 0;
            break;
          }
    for (;;) {
      std::vector<pollfd> waits;
      for (auto* pieces : {&out, &in}) {
        std::erase_if(*pieces, [](Piece& piece) { return !piece.bytes; });
        std::vector<bool> seen(size);
        for (Piece& piece : *pieces) {
          if (seen[piece.peer]) continue;
          seen[piece.peer] = true;
          const int socket = sockets[piece.peer];
          const ssize_t n = pieces == &out
                                ? send(socket, piece.data, piece.bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                : recv(socket, piece.data, piece.bytes, MSG_DONTWAIT);
          if (n > 0) piece.data += n, piece.bytes -= n;
          const bool gone = n == 0 || (n < 0 && errno != EAGAIN);
          if (gone && getenv("HOST_GPU_NETWORK"))
            error = ncclRemoteError;  // NVLink never notices; sockets do
          waits.push_back({gone ? -1 : socket,
                           short(pieces == &out || !piece.bytes ? POLLOUT | POLLIN * !piece.bytes : POLLIN),
                           0});
        }
      }
      if (waits.empty()) return;
      if (aborted) throw Aborted{};
      poll(waits.data(), waits.size(), 10);
    }
  }
  std::vector<char> gather(const void* mine, size_t bytes) {
    std::vector<char> all(bytes * size);
    std::vector<Piece> out, in;
    for (int peer = 0; peer < size; peer++)
      out.push_back({peer, (char*)mine, bytes}), in.push_back({peer, all.data() + peer * bytes, bytes});
    transfer(out, in);
    return all;
  }
  // NCCL would hang or mix up data. Say so, then hang.
  void agree(const std::string& call) {
    char mine[64] = {};
    call.copy(mine, 63);
    const auto all = gather(mine, 64);
    for (int peer = 0; peer < size; peer++)
      if (memcmp(mine, &all[peer * 64], 64)) {
        host_gpu::report("MISMATCH: rank " + std::to_string(rank) + " calls " + mine + ", rank " +
                         std::to_string(peer) + " " + &all[peer * 64]);
        hang();
      }
  }
  void serve() {
    for (std::unique_lock held(lock); wake.wait(held, [&] { return !queue.empty(); }), queue.front();) {
      Work work = std::move(queue.front());
      queue.pop_front();
      held.unlock(), work(), held.lock();
    }
    for (int socket : sockets)
      if (socket >= 0) close(socket);
  }
  void push(Work work) {
    std::lock_guard held(lock);
    queue.push_back(std::move(work));
    wake.notify_one();
  }
  void submit(const char* call, void* stream, std::vector<Range> buffers, Work work) {
    const int delay = delay_ms;
    const Network fate = network;
    if (observer) observer(name.c_str(), call);
    calls_made++, bytes_given += buffers.empty() ? 0 : buffers[0].bytes;
    const uint64_t number = ++issued;
    push([=, this, before = host_gpu::enqueue(id, number, stream, buffers)] {
      host_gpu::await(before);
      if (delay) usleep(1000 * delay);
      try {
        if (fate == kFailsAndHangs || fate == kFailsAndEnds) error = ncclRemoteError;
        if (fate == kHangs || fate == kFailsAndHangs) hang();
        if (fate == kWhole && !aborted) work();
      } catch (Aborted) {
      }  // an aborted call ends, and leaves its output unwritten
      host_gpu::complete(id, number);
    });
  }
};

namespace {
ncclResult_t refuse(ncclResult_t result, const char* why) {
  return snprintf(complaint, sizeof complaint, "%s", why), result;
}

ncclResult_t join(ncclComm_t* out, std::string name, int size, int rank, int device) {
  auto* comm = *out = new ncclComm;  // never freed: torch may still ask about it
  comm->rank = rank, comm->size = size, comm->device = device, comm->name = name,
  comm->sockets.assign(size, -1);
  auto address = [&](int of) {
    sockaddr_un at{AF_UNIX};
    snprintf(at.sun_path + 1, sizeof at.sun_path - 1, "host-gpu-%zx-%d", std::hash<std::string>{}(name), of);
    return at;
  };
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const auto own = address(rank);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, size)) return ncclSystemError;
  for (int peer = 0; peer < rank; peer++) {
    const auto theirs = address(peer);
    const int line = comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connect(line, (sockaddr*)&theirs, sizeof theirs)) usleep(2000);  // like NCCL, waits for every rank
    send(line, &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int left = size - 1 - rank, peer; left;)
    if (const int line = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
        line >= 0 && recv(line, &peer, sizeof peer, MSG_WAITALL) > 0)
      comm->sockets[peer] = line, left--;
  close(listener);
  const char* host = getenv("NCCL_HOSTID");
  const int gpu = host_gpu::physical(device) + (host ? 64 * atoi(host) : 0);
  const auto all = comm->gather(&gpu, sizeof gpu);
  std::vector<int> gpus((int*)all.data(), (int*)all.data() + size);
  std::ranges::sort(gpus);
  if (std::ranges::adjacent_find(gpus) != gpus.end())
    return refuse(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one CUDA device");
  std::thread([comm] { comm->serve(); }).detach();
  return ncclSuccess;
}

size_t width(ncclDataType_t type) {
  constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}
struct Bfloat {
  uint16_t bits;
  Bfloat(float x) {
    const uint32_t u = std::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};
template <class T>
void fold(const std::vector<char>& all, int size, size_t count, ncclRedOp_t op, void* out) {
  const T* parts = (const T*)all.data();
  for (size_t i = 0; i < count; i++) {
    T x = parts[i];
    for (int peer = 1; peer < size; peer++) {
      const T y = parts[peer * count + i];
      x = op == ncclProd  ? T(x * y)
          : op == ncclMax ? (y > x ? y : x)
          : op == ncclMin ? (y < x ? y : x)
                          : T(x + y);
    }
    ((T*)out)[i] = op == ncclAvg ? T(x / size) : x;
  }
}
void reduce(const std::vector<char>& all, int size, size_t count, ncclDataType_t type, ncclRedOp_t op,
            void* out) {
  constexpr decltype(&fold<float>) folds[] = {fold<int8_t>,  fold<uint8_t>,  fold<int32_t>,  fold<uint32_t>,
                                              fold<int64_t>, fold<uint64_t>, fold<_Float16>, fold<float>,
                                              fold<double>,  fold<Bfloat>};
  folds[type](all, size, count, op, out);
}

struct Exchange {
  ncclComm_t comm;
  void* stream;
  std::vector<Piece> out, in;
};
thread_local int depth;
thread_local std::vector<Exchange> exchanges;

bool on_its_device(ncclComm_t comm, const Range& range) {
  return !range.bytes || host_gpu::owner(range.start) == comm->device;
}
ncclResult_t collective(ncclComm_t comm, void* stream, const char* name, size_t count, ncclDataType_t type,
                        int detail, std::vector<Range> buffers, Work work) {
  for (Range& range : buffers)
    if (!on_its_device(comm, range))
      return refuse(ncclInvalidArgument, "a buffer is not on the communicator's device");
  char call[64];
  snprintf(call, sizeof call, "%s(%zu of type %d, %d)", name, count, type, detail);
  comm->submit(call, stream, buffers, [comm, work, call = std::string(call)] { comm->agree(call), work(); });
  return ncclSuccess;
}
ncclResult_t point_to_point(ncclComm_t comm, void* stream, Piece piece, bool sending) {
  if (!on_its_device(comm, {piece.data, piece.bytes}))
    return refuse(ncclInvalidArgument, "a buffer is not on the communicator's device");
  ncclGroupStart();
  if (exchanges.empty() || exchanges.back().comm != comm) exchanges.push_back({comm, stream});
  (sending ? exchanges.back().out : exchanges.back().in).push_back(piece);
  return ncclGroupEnd();
}
Range reads(const void* at, size_t bytes) { return {(const char*)at, bytes, false}; }
Range writes(void* at, size_t bytes) { return {(const char*)at, bytes, true}; }
}  // namespace

extern "C" {
uint64_t host_gpu_collectives() { return calls_made; }
uint64_t host_gpu_collective_bytes() { return bytes_given; }
uint64_t host_gpu_communicators() { return comms; }
void host_gpu_delay(int milliseconds) { delay_ms = milliseconds; }
void host_gpu_set_network(Network state) { network = state; }
void host_gpu_observe_nccl(decltype(observer) callback) { observer = callback; }
const char* ncclGetLastError(ncclComm_t) { return complaint; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, 64, "%x%x", random(), random());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  int device;
  cudaGetDevice(&device);
  return join(comm, id.internal, size, rank, device);
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  host_gpu::await({{comm->id, comm->issued}});
  using Wish = std::array<int, 3>;
  const Wish mine{color, key, comm->rank};
  const auto all = comm->gather(&mine, sizeof mine);
  int size = 0, rank = 0;
  for (int peer = 0; peer < comm->size; peer++)
    if (const Wish& theirs = ((Wish*)all.data())[peer]; theirs[0] == color) size++, rank += theirs < mine;
  const auto name = comm->name + "/" + std::to_string(comm->splits++) + "/" + std::to_string(color);
  if (*out = nullptr; color != NCCL_SPLIT_NOCOLOR) return join(out, name, size, rank, comm->device);
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  host_gpu::await({{comm->id, comm->issued}});
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  comm->push(nullptr);
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->aborted = true;
  ncclCommDestroy(comm);
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  depth++;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  if (!--depth)
    for (Exchange& each : std::exchange(exchanges, {})) {
      std::vector<Range> buffers;
      for (Piece& piece : each.out) buffers.push_back(reads(piece.data, piece.bytes));
      for (Piece& piece : each.in) buffers.push_back(writes(piece.data, piece.bytes));
      each.comm->submit("SendRecv", each.stream, buffers, [each] { each.comm->transfer(each.out, each.in); });
    }
  return ncclSuccess;
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(comm, stream, {peer, (char*)from, count * width(type)}, true);
  return ncclSuccess;
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(comm, stream, {peer, (char*)to, count * width(type)}, false);
  return ncclSuccess;
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  ncclGroupStart();
  for (size_t peer = 0, bytes = count * width(type); peer < size_t(comm->size); peer++)
    ncclSend((char*)from + peer * bytes, count, type, peer, comm, stream),
        ncclRecv((char*)to + peer * bytes, count, type, peer, comm, stream);
  ncclGroupEnd();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * width(type);
  return collective(comm, stream, "AllReduce", count, type, op, {reads(from, bytes), writes(to, bytes)},
                    [=] { reduce(comm->gather(from, bytes), comm->size, count, type, op, to); });
  return ncclSuccess;
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * width(type);
  return collective(comm, stream, "Reduce", count, type, root,
                    {reads(from, bytes), writes(to, root == comm->rank ? bytes : 0)}, [=] {
                      if (auto all = comm->gather(from, bytes); root == comm->rank)
                        reduce(all, comm->size, count, type, op, to);
                    });
  return ncclSuccess;
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = count * width(type);
  return collective(comm, stream, "AllGather", count, type, 0,
                    {reads(from, bytes), writes(to, bytes * comm->size)},
                    [=] { std::ranges::copy(comm->gather(from, bytes), (char*)to); });
  return ncclSuccess;
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * width(type);
  return collective(comm, stream, "ReduceScatter", count, type, op,
                    {reads(from, bytes * comm->size), writes(to, bytes)}, [=] {
                      std::vector<char> all(bytes * comm->size);
                      std::vector<Piece> out, in;
                      for (int peer = 0; peer < comm->size; peer++)
                        out.push_back({peer, (char*)from + peer * bytes, bytes}),
                            in.push_back({peer, all.data() + peer * bytes, bytes});
                      comm->transfer(out, in);
                      reduce(all, comm->size, count, type, op, to);
                    });
  return ncclSuccess;
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * width(type);
  const bool sends = root == comm->rank;
  return collective(comm, stream, "Broadcast", count, type, root,
                    {sends && from == to ? reads(from, bytes) : writes(to, bytes)}, [=] {
                      std::vector<Piece> out;
                      for (int peer = 0; sends && peer < comm->size; peer++)
                        out.push_back({peer, (char*)from, bytes});
                      comm->transfer(out, {{root, (char*)to, bytes}});
                    });
  return ncclSuccess;
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
}  // extern "C"
