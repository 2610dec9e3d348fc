#include "shardwright/comm/host_link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>

#include <fmt/format.h>

namespace shardwright {
namespace {

constexpr size_t kFlagBytes = 4 * kCacheLineBytes;
// Rings of this size stay in the cores' caches. With many ranks they shrink, so that a rank's
// rings take about 8 MiB at most.
constexpr size_t kLargestRingBytes = size_t{256} << 10;
constexpr size_t kSmallestRingBytes = size_t{16} << 10;
constexpr size_t kBytesOfAllRings = size_t{4} << 20;
constexpr size_t kBytesOfAllBuffers = size_t{128} << 20;
constexpr int64_t kPageBytes = 64 << 10;  // A multiple of any machine's.

// What a rank tells all others through the group. Anyone on the host can list the name, so a
// visitor must also know the secret.
struct Invitation {
  std::array<uint64_t, 2> name = {};  // Zeros: it does not listen.
  std::array<uint64_t, 2> secret = {};
  std::array<uint64_t, 4> unused = {};
};

// Comes with the memory's descriptor.
struct Greeting {
  std::array<uint64_t, 2> secret = {};
  int64_t rank = 0;
};

class GreetingMessage {
 public:
  GreetingMessage() {
    header_.msg_iov = &part_;
    header_.msg_iovlen = 1;
    header_.msg_control = control_.data();
    header_.msg_controllen = control_.size();
  }
  GreetingMessage(const GreetingMessage&) = delete;
  GreetingMessage& operator=(const GreetingMessage&) = delete;
  ~GreetingMessage() = default;

  bool send(const FileDescriptor& socket, const Greeting& greeting, int file) {
    greeting_ = greeting;
    cmsghdr* const rights = CMSG_FIRSTHDR(&header_);
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
    return sendmsg(socket.get(), &header_, MSG_NOSIGNAL) == sizeof greeting_;
  }

  // The file, if one came.
  FileDescriptor receive(const FileDescriptor& socket) {
    if (recvmsg(socket.get(), &header_, MSG_CMSG_CLOEXEC) <= 0) return FileDescriptor();
    const cmsghdr* const rights = CMSG_FIRSTHDR(&header_);
    int file = -1;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
      std::memcpy(&file, CMSG_DATA(rights), sizeof file);
    return FileDescriptor(file);
  }

  const Greeting& greeting() const { return greeting_; }

 private:
  Greeting greeting_;
  iovec part_{&greeting_, sizeof greeting_};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_ = {};
  msghdr header_ = {};
};

FileDescriptor open_socket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// `call` is bind or connect. A name that starts with a zero is abstract.
template <typename Call>
bool with_address(const Call& call, const FileDescriptor& socket, const Invitation& invitation) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const char* const end = fmt::format_to(address.sun_path + 1, "shardwright-{:016x}{:016x}",
                                         invitation.name[0], invitation.name[1]);
  const auto size = static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address));
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0;
}

bool is_own_user(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

std::unique_ptr<HostLink> map_link(FileDescriptor socket, const FileDescriptor& file,
                                   LinkLayout layout, bool is_first) {
  const size_t bytes = layout.total_bytes();
  struct stat status = {};
  if (fstat(file.get(), &status) != 0 || std::cmp_not_equal(status.st_size, bytes)) return nullptr;
  void* const map = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (map == MAP_FAILED) return nullptr;
  Memory memory(static_cast<std::byte*>(map), [bytes](std::byte* start) { munmap(start, bytes); });
  return std::make_unique<HostLink>(std::move(socket), std::move(memory), layout, is_first);
}

// The rings' pages are allocated now, so that a lack of them cannot be a SIGBUS later.
std::unique_ptr<HostLink> visit(const Invitation& host, int rank, LinkLayout layout) {
  FileDescriptor socket = open_socket();
  if (host.name == Invitation().name || !with_address(connect, socket, host) ||
      !is_own_user(socket))
    return nullptr;
  const FileDescriptor file(memfd_create("shardwright", MFD_CLOEXEC));
  const auto bytes = static_cast<off_t>(layout.total_bytes());
  // A limit on the size of files holds for this one too, and passing it raises a signal.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || std::cmp_less(limit.rlim_cur, bytes) ||
      fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 || ftruncate(file.get(), bytes) != 0 ||
      posix_fallocate(file.get(), 0, static_cast<off_t>(layout.buffers_at(true))) != 0 ||
      !GreetingMessage().send(socket, {host.secret, rank}, file.get()))
    return nullptr;
  return map_link(std::move(socket), file, layout, false);
}

void receive_visits(const FileDescriptor& listener, const Invitation& own, int rank,
                    LinkLayout layout, std::vector<std::unique_ptr<HostLink>>& links) {
  for (int waiting = SOMAXCONN; waiting > 0; --waiting) {
    FileDescriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) return;
    if (!is_own_user(socket)) continue;
    GreetingMessage message;
    const FileDescriptor file = message.receive(socket);
    const Greeting& visitor = message.greeting();
    if (visitor.secret == own.secret && visitor.rank > rank && visitor.rank < std::ssize(links))
      links[visitor.rank] = map_link(std::move(socket), file, layout, true);
  }
}

}  // namespace

size_t LinkLayout::ring_at(bool first) const {
  return kFlagBytes + (first ? 0 : ByteRing::kHeaderBytes + ring_bytes);
}

size_t LinkLayout::buffers_at(bool first) const {
  const auto rings_end = static_cast<int64_t>(ring_at(false) + ByteRing::kHeaderBytes + ring_bytes);
  return round_up(rings_end, kPageBytes) + (first ? 0 : buffer_bytes);
}

HostLink::HostLink(FileDescriptor socket, Memory memory, LinkLayout layout, bool is_first)
    : socket_(std::move(socket)),
      memory_(std::move(memory)),
      is_first_(is_first),
      outgoing_(memory_.get() + layout.ring_at(is_first), layout.ring_bytes),
      incoming_(memory_.get() + layout.ring_at(!is_first), layout.ring_bytes) {
  const MutableBytes own(memory_.get() + layout.buffers_at(is_first), layout.buffer_bytes);
  const MutableBytes theirs(memory_.get() + layout.buffers_at(!is_first), layout.buffer_bytes);
  // A kernel before 5.14 cannot do this. Its pages come when they are touched.
  const auto reserve = [own](int64_t bytes) {
    constexpr int kPopulateWrite = 23;
    return madvise(own.data(), bytes, kPopulateWrite) == 0 || errno == EINVAL;
  };
  buffers_ = std::make_shared<SharedBuffers>(memory_, own, theirs, reserve);
}

std::atomic_ref<uint32_t> HostLink::sleeps(bool first) const {
  return std::atomic_ref(
      *reinterpret_cast<uint32_t*>(memory_.get() + (first ? 0 : kFlagBytes / 2)));
}

// The rings' counts and these flags are all sequentially consistent. So either a rank that is about
// to sleep sees the new count, or the other sees its flag.
bool HostLink::move(Bytes& send, MutableBytes& receive) {
  const size_t written = send.empty() ? 0 : outgoing_.write(send);
  const size_t read = receive.empty() ? 0 : incoming_.read(receive);
  if (written + read == 0) return false;
  send = send.subspan(written);
  receive = receive.subspan(read);
  if (sleeps(!is_first_).load() != 0 && sleeps(!is_first_).exchange(0) != 0)
    ::send(socket_.get(), "", 1, MSG_NOSIGNAL);  // If it is full or closed, nobody needs waking.
  return true;
}

void HostLink::announce_sleep(bool is_sleeping) { sleeps(is_first_).store(is_sleeping ? 1 : 0); }

bool HostLink::take_wake_ups() {
  std::array<char, 64> ignored{};
  const ssize_t count = recv(socket_.get(), ignored.data(), ignored.size(), 0);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

void HostLink::hang_up() { shutdown(socket_.get(), SHUT_RDWR); }

// Each rank visits the lower ones. A name exists only within its own host and network namespace, so
// nothing else needs to tell which ranks are neighbours.
std::vector<std::unique_ptr<HostLink>> link_host(Round& round, int rank, int world_size,
                                                 bool willing) {
  const LinkLayout layout{
      std::clamp(std::bit_floor(kBytesOfAllRings / world_size), kSmallestRingBytes,
                 kLargestRingBytes),
      std::max<size_t>(std::bit_floor(kBytesOfAllBuffers / world_size), kPageBytes)};
  const FileDescriptor listener = willing ? open_socket() : FileDescriptor();
  Invitation own;
  if (!willing ||
      getrandom(&own, offsetof(Invitation, unused), 0) != offsetof(Invitation, unused) ||
      !with_address(bind, listener, own) || listen(listener.get(), SOMAXCONN) != 0)
    own = {};
  const std::vector<HeaderPayload> invitations =
      round.exchange_headers(std::bit_cast<HeaderPayload>(own));

  std::vector<std::unique_ptr<HostLink>> links(world_size);
  for (int peer = 0; willing && peer < rank; ++peer)
    links[peer] = visit(std::bit_cast<Invitation>(invitations[peer]), rank, layout);
  round.exchange_headers(HeaderPayload{});  // Every visit has now been made.
  if (own.name != Invitation().name) receive_visits(listener, own, rank, layout, links);

  std::vector<HeaderPayload> linked(world_size);
  for (int peer = 0; peer < world_size; ++peer) linked[peer][0] = links[peer] ? 1 : 0;
  linked = round.exchange_headers(linked);
  for (int peer = 0; peer < world_size; ++peer) {
    if (linked[peer][0] == 0) links[peer].reset();
  }
  return links;
}

}  // namespace shardwright
