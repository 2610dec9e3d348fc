#include "shardwright/server/http_server.h"

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <deque>
#include <future>
#include <list>
#include <ranges>
#include <thread>

#include "shardwright/core/process_limits.h"

namespace shardwright::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;

constexpr size_t kReadBytes = 32 << 10;
// A client that is still sending gets this long to see a refusal, which a reset would discard.
constexpr Clock::duration kLinger = 2s;

class Connection;

// What all connections read.
struct Shared : HttpServer::Context {
  std::optional<asio::ssl::context> tls;
  std::atomic<bool> keeps_alive = true;
  std::atomic<int> connections = 0;
};

// One thread, and the connections that only it touches.
struct Loop {
  std::list<Connection*> connections;  // The one whose last response is oldest comes first.
  asio::io_context context{1};
  asio::steady_timer timer{context};
  std::jthread thread;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Loop& loop, Shared& shared)
      : loop_(loop),
        shared_(shared),
        place_(loop.connections.insert(loop.connections.end(), this)),
        socket_(std::move(socket)),
        memory_(shared.buffers) {}
  ~Connection() {
    close();
    --shared_.connections;
  }

  void start() {
    error_code ignored;
    ignored = socket_.set_option(tcp::no_delay(true), ignored);
    if (!shared_.tls) return await_request();
    enter(Phase::kReceiving, shared_.limits.transfer);
    tls_.emplace(socket_, *shared_.tls)
        .async_handshake(asio::ssl::stream_base::server,
                         [self = shared_from_this()](error_code error) {
                           if (!error) self->await_request();
                         });
  }

  bool is_idle() const { return phase_ == Phase::kIdle; }
  bool is_running() const { return phase_ == Phase::kRunning; }
  Clock::time_point deadline() const { return deadline_; }

  // Whatever is pending ends with an error, which drops the connection.
  void close() {
    if (!socket_.is_open()) return;
    loop_.connections.erase(place_);
    error_code ignored;
    ignored = socket_.close(ignored);
  }

 private:
  enum class Phase { kIdle, kReceiving, kRunning, kSending, kLingering };

  void enter(Phase phase, std::optional<Clock::duration> limit) {
    phase_ = phase;
    deadline_ = limit ? Clock::now() + *limit : Clock::time_point::max();
  }

  void await_request() {
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(shared_.limits.request_bytes);
    head_.reset();
    enter(Phase::kIdle, shared_.limits.idle);
    parse();
  }

  void read() {
    auto done = [self = shared_from_this()](error_code error, size_t bytes) {
      if (error) return;
      if (self->phase_ == Phase::kLingering) return self->read();
      self->input_.commit(bytes);
      self->parse();
    };
    const asio::mutable_buffer room = input_.prepare(kReadBytes);
    tls_ ? tls_->async_read_some(room, std::move(done))
         : socket_.async_read_some(room, std::move(done));
  }

  void write(std::string head, std::function<void()> then) {
    output_head_ = std::move(head);
    const std::array parts = {asio::buffer(std::as_const(output_head_)),
                              asio::buffer(std::as_const(response_.body.bytes))};
    auto done = [self = shared_from_this(), then = std::move(then)](error_code error,
                                                                    size_t /*bytes*/) {
      if (!error) then();
    };
    tls_ ? asio::async_write(*tls_, parts, std::move(done))
         : asio::async_write(socket_, parts, std::move(done));
  }

  void parse() {
    try {
      while (input_.size() > 0 && !parser_->is_done()) {
        if (is_idle()) enter(Phase::kReceiving, shared_.limits.transfer);
        error_code error;
        input_.consume(parser_->put(input_.data(), error));
        if (error == http::error::need_more && input_.size() <= kMaxHeaderBytes) break;
        if (error) refuse_syntax(error);
        check_body_size(parser_->get().body().size());
        memory_.resize(std::ssize(parser_->get().body()));
        if (parser_->is_header_done() && !head_ && admit())
          return write("HTTP/1.1 100 Continue\r\n\r\n", [this] { parse(); });
      }
    } catch (const std::exception& error) {
      memory_.release();
      parser_.reset();
      return respond(shared_.handler.refuse(status_of(error)), false);
    }
    parser_->is_done() ? dispatch() : read();
  }

  [[noreturn]] void refuse_syntax(error_code error) const {
    if (error == http::error::body_limit) {
      reject(Code::kTooLarge, "the body is larger than --max-request-size, which is {}",
             format_bytes(shared_.limits.request_bytes));
    }
    if (error == http::error::header_limit)
      reject(Code::kTooLarge, "the headers are larger than {}", format_bytes(kMaxHeaderBytes));
    refuse("the request is not valid HTTP/1.1: {}", error.message());
  }

  void check_body_size(uint64_t bytes) const {
    if (bytes <= most_body_bytes_) return;
    reject(Code::kTooLarge, "the body is larger than this route's limit of {}",
           format_bytes(static_cast<int64_t>(most_body_bytes_)));
  }

  // Returns whether the client waits for leave to send the body.
  bool admit() {
    auto& request = parser_->get();
    head_ = {request.method_string(), request.target(), request[http::field::authorization],
             request[http::field::content_encoding]};
    if (const auto length = request.find("Inference-Header-Content-Length");
        length != request.end()) {
      head_->inference_header_length = length->value();
    }
    head_->has_client_certificate =
        tls_ && SSL_get0_peer_certificate(tls_->native_handle()) != nullptr;
    most_body_bytes_ = shared_.handler.admit(*head_);
    check_body_size(parser_->content_length().value_or(0));
    // No page of it is touched before its bytes arrive.
    request.body().reserve(parser_->content_length().value_or(0) + kJsonPaddingBytes);
    return !parser_->is_done() &&
           boost::beast::iequals(request[http::field::expect], "100-continue");
  }

  void dispatch() {
    enter(Phase::kRunning, std::nullopt);
    const bool keep_alive = parser_->keep_alive() && parser_->get().version() == 11;
    // The reply gives its reference up, so that the connection always ends on this thread.
    shared_.handler.handle(*head_, parser_->release().body(), std::move(memory_),
                           [self = shared_from_this(), keep_alive](HttpResponse response) mutable {
                             asio::io_context& context = self->loop_.context;
                             asio::post(context, [own = std::move(self), keep_alive,
                                                  response = std::move(response)]() mutable {
                               own->respond(std::move(response), keep_alive);
                             });
                           });
  }

  void respond(HttpResponse response, bool keep_alive) {
    if (!socket_.is_open()) return;
    response_ = std::move(response);
    keep_alive &= shared_.keeps_alive;
    enter(Phase::kSending, shared_.limits.transfer);
    loop_.connections.splice(loop_.connections.end(), loop_.connections, place_);
    const auto status = static_cast<http::status>(response_.status);
    std::string head =
        fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\n",
                    response_.status, std::string_view(http::obsolete_reason(status)),
                    response_.content_type, response_.body.bytes.size());
    if (response_.body.json_bytes)
      head += fmt::format("Inference-Header-Content-Length: {}\r\n", *response_.body.json_bytes);
    if (status == http::status::unauthorized) head += "WWW-Authenticate: Bearer\r\n";
    head += keep_alive ? "\r\n" : "Connection: close\r\n\r\n";
    if (head_ && head_->method == "HEAD") response_.body.bytes.clear();
    write(std::move(head), [this, keep_alive] {
      std::exchange(response_, {});
      if (keep_alive) return await_request();
      error_code ignored;
      ignored = socket_.shutdown(tcp::socket::shutdown_send, ignored);
      enter(Phase::kLingering, kLinger);
      read();
    });
  }

  Loop& loop_;
  Shared& shared_;
  const std::list<Connection*>::iterator place_;
  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point deadline_;

  boost::beast::flat_buffer input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::optional<HttpHead> head_;
  uint64_t most_body_bytes_ = 0;
  Reservation memory_;
  std::string output_head_;
  HttpResponse response_;
};

asio::ssl::context make_tls(const Credentials& credentials) {
  asio::ssl::context tls(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(tls.native_handle(), TLS1_2_VERSION);
  try {
    tls.use_certificate_chain(asio::buffer(credentials.certificate));
    tls.use_private_key(asio::buffer(credentials.key), asio::ssl::context::pem);
    if (SSL_CTX_check_private_key(tls.native_handle()) != 1)
      refuse("--tls-key is not the key of --tls-cert");
    if (credentials.client_ca.empty()) return tls;
    tls.add_certificate_authority(asio::buffer(credentials.client_ca));
  } catch (const boost::system::system_error& error) {
    refuse("cannot use --tls-cert, --tls-key or --tls-client-ca: {}", error.code().message());
  }
  // A wrong certificate ends the handshake. A probe has none, so that is left to the routes.
  tls.set_verify_mode(asio::ssl::verify_peer);
  constexpr std::array<unsigned char, 1> kSessionContext = {1};
  SSL_CTX_set_session_id_context(tls.native_handle(), kSessionContext.data(),
                                 kSessionContext.size());
  return tls;
}

template <typename Predicate>
void close_if(Loop& loop, const Predicate& holds) {
  for (auto next = loop.connections.begin(); next != loop.connections.end();) {
    if (Connection* const connection = *next++; holds(*connection)) connection->close();
  }
}

// The queue bounds the connections whose requests are running. Beside those a few may always stay,
// so that a probe has time to send its request.
void close_oldest(Loop& loop) {
  constexpr int kSpared = 32;
  auto waiting = loop.connections | std::views::filter(std::not_fn(&Connection::is_running));
  if (std::ranges::next(waiting.begin(), kSpared, waiting.end()) != waiting.end())
    waiting.front()->close();
}

void enforce_deadlines(Loop& loop) {
  close_if(loop, [now = Clock::now()](const Connection& connection) {
    return connection.deadline() < now;
  });
  loop.timer.expires_after(250ms);
  loop.timer.async_wait([&loop](error_code /*cancelled*/) { enforce_deadlines(loop); });
}

}  // namespace

struct HttpServer::State {
  explicit State(const Context& context)
      : shared{context},
        loops(std::clamp(std::min(usable_cpus() / 2, context.limits.connections / 64), 1, 16)) {}

  void accept() {
    Loop& loop = loops[accepted++ % loops.size()];
    acceptor.async_accept(loop.context, [this, &loop](error_code error, tcp::socket socket) {
      if (!acceptor.is_open()) return;
      if (error) {  // Such as a lack of descriptors, which would come again at once.
        pause.expires_after(10ms);
        return pause.async_wait([this](error_code /*cancelled*/) { accept(); });
      }
      ++shared.connections;
      asio::post(loop.context, [this, &loop, own = std::move(socket)]() mutable {
        std::make_shared<Connection>(std::move(own), loop, shared)->start();
        if (loop.connections.size() * loops.size() <=
            static_cast<size_t>(shared.limits.connections))
          return;
        close_oldest(loop);
      });
      accept();
    });
  }

  Shared shared;
  std::deque<Loop> loops;
  tcp::acceptor acceptor{loops.front().context};
  asio::steady_timer pause{loops.front().context};
  size_t accepted = 0;
  int port = 0;
};

HttpServer::HttpServer(const Endpoint& address, const Context& context)
    : state_(std::make_unique<State>(context)) {
  if (context.credentials.has_tls()) state_->shared.tls = make_tls(context.credentials);
  try {
    state_->acceptor = {
        state_->loops.front().context,
        {asio::ip::make_address(address.host), static_cast<uint16_t>(address.port)}};
  } catch (const boost::system::system_error& error) {
    fail(ErrorKind::kUnavailable, "cannot listen for HTTP on {}: {}", address.text(),
         error.code().message());
  }
  state_->port = state_->acceptor.local_endpoint().port();
  state_->accept();
  for (Loop& loop : state_->loops) {
    enforce_deadlines(loop);
    loop.thread = std::jthread([&loop] { loop.context.run(); });
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): if it cannot stop its threads, the process must end.
HttpServer::~HttpServer() {
  drain();
  for (Loop& loop : state_->loops) {
    loop.context.stop();
    loop.thread.join();
  }
}

int HttpServer::port() const { return state_->port; }

void HttpServer::stop_keeping_alive() { state_->shared.keeps_alive = false; }

void HttpServer::drain() {
  stop_keeping_alive();
  std::promise<void> closed;
  asio::post(state_->loops.front().context, [&] {
    error_code ignored;
    ignored = state_->acceptor.close(ignored);
    closed.set_value();
  });
  closed.get_future().wait();
  while (state_->shared.connections > 0) {
    std::this_thread::sleep_for(20ms);
    for (Loop& loop : state_->loops)
      asio::post(loop.context, [&loop] { close_if(loop, std::mem_fn(&Connection::is_idle)); });
  }
}

}  // namespace shardwright::server
