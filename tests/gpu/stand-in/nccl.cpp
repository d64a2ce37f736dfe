// NCCL's sum over the processes of one machine, which meet in a file that each maps.
//
// STAND_IN_NCCL=wrong makes its sums wrong in rank 1, and STAND_IN_NCCL=refuses keeps rank 1 from joining, for which
// the others wait.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "launch.h"

namespace {
enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
enum { SUM = 0, FLOAT32 = 7 };
constexpr size_t MOST_RANKS = 8, VALUES_AT_ONCE = 1 << 14;

struct UniqueId {
  char path[128];
};

struct Meeting {
  std::atomic<size_t> arrivals;
  int cards[MOST_RANKS];
  float values[MOST_RANKS][VALUES_AT_ONCE];
};

struct Communicator {
  Meeting *meeting;
  int rank, count;
  size_t rounds;

  void wait_for_all() {
    rounds++;
    meeting->arrivals++;
    while (meeting->arrivals < rounds * count) sched_yield();
  }
};

bool is_told(const char *word) { return !strcmp(getenv("STAND_IN_NCCL") ?: "", word); }
}  // namespace

extern "C" {
const char *ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "unhandled error"; }

int ncclGetUniqueId(UniqueId *id) {
  *id = {"/tmp/stand-in-nccl-XXXXXX"};
  int file = mkstemp(id->path);
  return file >= 0 && ftruncate(file, sizeof(Meeting)) == 0 && close(file) == 0 ? SUCCESS : SYSTEM_ERROR;
}

int ncclCommInitRank(Communicator **joined, int count, UniqueId id, int rank) {
  if (size_t(count) > MOST_RANKS || card_index() < 0) return INVALID_ARGUMENT;
  if (is_told("refuses") && rank == 1) return unlink(id.path), SYSTEM_ERROR;
  while (is_told("refuses")) pause();
  int file = open(id.path, O_RDWR);
  void *mapped = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) return SYSTEM_ERROR;
  close(file);
  Communicator own = {static_cast<Meeting *>(mapped), rank, count};
  int *cards = own.meeting->cards;
  cards[rank] = card_index();
  own.wait_for_all();
  unlink(id.path);
  // NCCL takes no card twice.
  for (int other = 0; other < count; other++) {
    if (std::count(cards, cards + count, cards[other]) > 1) return INVALID_USAGE;
  }
  *joined = new Communicator(own);
  return SUCCESS;
}

int ncclCommAbort(Communicator *own) {
  delete own;
  return SUCCESS;
}

int ncclAllReduce(const float *from, float *to, size_t count, int type, int operation, Communicator *own, void *) {
  bool is_on_card = is_allocated(from, count * sizeof(float)) && is_allocated(to, count * sizeof(float));
  if (type != FLOAT32 || operation != SUM || !is_on_card) return INVALID_ARGUMENT;
  count_launch("nccl");
  for (size_t first = 0; first < count; first += VALUES_AT_ONCE) {
    size_t size = std::min(VALUES_AT_ONCE, count - first);
    std::copy_n(from + first, size, own->meeting->values[own->rank]);
    own->wait_for_all();
    for (size_t i = 0; i < size; i++) {
      to[first + i] = 0.0f;
      for (int rank = 0; rank < own->count; rank++) to[first + i] += own->meeting->values[rank][i];
    }
    own->wait_for_all();
  }
  if (is_told("wrong") && own->rank == 1) to[count - 1] += 1.0f;
  return SUCCESS;
}
}
