#include "shardwright/cli/manifests.h"

#include <algorithm>
#include <cmath>
#include <regex>

#include <fmt/format.h>

#include "shardwright/core/arithmetic.h"
#include "shardwright/core/digest.h"
#include "shardwright/core/error.h"
#include "shardwright/core/text.h"
#include "shardwright/server/runtime/memory_needs.h"

namespace shardwright::cli {
namespace {

using fmt::literals::operator""_a;

constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kMaxConfigMapBytes = kMebibyte;
constexpr int kDrainSeconds = 10;  // For Services and front ends to learn that a pod is going.

constexpr std::string_view kConfigMap = R"(apiVersion: v1
kind: ConfigMap
metadata:
  name: "{plan_name}"
  labels: {{app.kubernetes.io/instance: "{fleet}"}}
immutable: true
data:
  plan.json: {plan}
)";

// The Deployment, Service and disruption budget of the front ends, or of one rank's replicas.
constexpr std::string_view kComponent = R"(---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "{name}"
  labels: {labels}
spec:
  replicas: {replicas}
  minReadySeconds: {drain_seconds}
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {{maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels: {labels}
  template:
    metadata:
      labels: {labels}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {grace_seconds}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {{type: RuntimeDefault}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {labels}
      containers:
        - name: server
          image: {image}
          command: [shardwright, serve]
          args:{args}
          ports:
            - {{name: http, containerPort: {http_port}}}
            - {{name: grpc, containerPort: {grpc_port}}}
          livenessProbe:
            httpGet: {{path: /v2/health/live, port: http, scheme: {scheme}}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {{path: /v2/health/ready, port: http, scheme: {scheme}}}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {{cpu: "{requested_cpus:g}", memory: {memory}Mi}}
            limits: {{cpu: "{cpus}"{gpu}}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {{drop: [ALL]}}
          volumeMounts:{mounts}
      volumes:{volumes}
---
apiVersion: v1
kind: Service
metadata:
  name: "{name}"
  labels: {labels}
spec:{headless}
  selector: {labels}
  ports:
    - {{name: http, port: {http_port}}}
    - {{name: grpc, port: {grpc_port}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "{name}"
  labels: {labels}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {labels}
)";

// fmt escapes all that is not printable, and as YAML does. JSON would leave some line breaks in.
std::string yaml_string(std::string_view text) { return fmt::format("{:?}", text); }

void check_name(const std::string& name, const char* flag, const char* pattern, const char* rule) {
  if (name.size() <= 253 && std::regex_match(name, std::regex(pattern))) return;
  refuse("{} is {}, but Kubernetes needs {}", flag, in_quotes(name), rule);
}

void check_names(const Fleet& fleet) {
  check_name(fleet.name, "--name", "[a-z]([-a-z0-9]{0,50}[a-z0-9])?",
             "a letter and then lowercase letters, digits and inner dashes, 52 at most");
  for (const auto& [name, flag] : {std::pair{std::optional(fleet.volume_claim), "--volume-claim"},
                                   std::pair{fleet.token_secret, "--token-secret"},
                                   std::pair{fleet.tls_secret, "--tls-secret"}}) {
    if (name)
      check_name(*name, flag, "[a-z0-9]([-.a-z0-9]*[a-z0-9])?",
                 "lowercase letters, digits, and inner dashes and dots");
  }
}

class Writer {
 public:
  explicit Writer(const Fleet& fleet)
      : fleet_(fleet),
        plan_name_(
            fmt::format("{}-plan-{:08x}", fleet.name, Digest().add(fleet.plan).value() >> 32)) {
    args_ = {"/models/" + fleet.path,
             "--name=" + fleet.name,
             "--host=0.0.0.0",
             "--plan=/plan/plan.json",
             fmt::format("--drain-seconds={}", kDrainSeconds),
             fmt::format("--buffer-memory={}", fleet.buffer_bytes)};
    args_.insert(args_.end(), fleet.model_flags.begin(), fleet.model_flags.end());
    mount("models", fmt::format("persistentVolumeClaim: {{claimName: {}, readOnly: true}}",
                                yaml_string(fleet.volume_claim)));
    mount("plan", fmt::format("configMap: {{name: {}}}", yaml_string(plan_name_)));
    if (fleet.token_secret) {
      mount("token", fmt::format("secret: {{secretName: {}}}", yaml_string(*fleet.token_secret)));
      args_.emplace_back("--token-file=/token/token");
    }
    if (fleet.tls_secret) {
      mount("tls", fmt::format("secret: {{secretName: {}}}", yaml_string(*fleet.tls_secret)));
      args_.insert(args_.end(), {"--tls-cert=/tls/tls.crt", "--tls-key=/tls/tls.key"});
      if (!fleet.token_secret) args_.emplace_back("--tls-client-ca=/tls/ca.crt");
    }
    if (!fleet.token_secret && !fleet.tls_secret) args_.emplace_back("--insecure");
  }

  std::string config_map() const {
    return fmt::format(kConfigMap, "plan_name"_a = plan_name_, "fleet"_a = fleet_.name,
                       "plan"_a = yaml_string(fleet_.plan));
  }

  std::string shard_servers(const Fleet::Rank& rank) const {
    const int64_t bytes = server::kUpdateBytes + (fleet_.has_gpus ? 0 : rank.bytes);
    return format({service_of(rank),
                   fmt::format("rank-{}", rank.number),
                   fleet_.replicas,
                   bytes,
                   {fmt::format("--rank={}", rank.number)},
                   fleet_.has_gpus,
                   true,
                   1 - fleet_.front_end_share.value_or(0)});
  }

  std::string whole_servers() const {
    const int64_t bytes = server::dense_layer_bytes(fleet_.dense_bytes) +
                          (fleet_.has_gpus ? 0 : fleet_.ranks.front().bytes);
    return format({fleet_.name, "server", fleet_.replicas, bytes, {}, fleet_.has_gpus});
  }

  std::string front_ends() const {
    Component front{fleet_.name, "front-end", fleet_.front_ends,
                    server::dense_layer_bytes(fleet_.dense_bytes)};
    front.cpu_share = fleet_.front_end_share.value_or(1);
    if (fleet_.tls_secret) front.args.emplace_back("--shard-ca=/tls/ca.crt");
    for (const Fleet::Rank& rank : fleet_.ranks) {
      front.args.push_back(
          fmt::format("--shard={}={}:{}", rank.number, service_of(rank), server::kDefaultGrpcPort));
    }
    return format(front);
  }

 private:
  struct Component {
    std::string name;
    std::string role;
    int replicas = 0;
    int64_t bytes = 0;
    std::vector<std::string> args;
    bool has_gpu = false;
    bool is_headless = false;  // So that its name resolves to every replica.
    double cpu_share = 1;
  };

  std::string service_of(const Fleet::Rank& rank) const {
    return fmt::format("{}-rank-{}", fleet_.name, rank.number);
  }

  void mount(std::string_view name, const std::string& source) {
    mounts_ += fmt::format("\n            - {{name: {0}, mountPath: /{0}, readOnly: true}}", name);
    volumes_ += fmt::format("\n        - {{name: {}, {}}}", name, source);
  }

  std::string format(const Component& component) const {
    std::string args;
    for (const std::vector<std::string>& list : {args_, component.args}) {
      // Kubernetes would put a variable's value in the place of $(NAME).
      for (const std::string& arg : list)
        args +=
            "\n            - " + yaml_string(std::regex_replace(arg, std::regex(R"(\$)"), "$$$$"));
    }
    const server::Limits limits;
    const int64_t bytes =
        saturating_add(component.bytes, server::process_bytes(fleet_.buffer_bytes));
    return fmt::format(
        kComponent, "name"_a = component.name,
        "labels"_a =
            fmt::format(R"({{app.kubernetes.io/instance: "{}", app.kubernetes.io/component: {}}})",
                        fleet_.name, component.role),
        "replicas"_a = component.replicas, "drain_seconds"_a = kDrainSeconds,
        "grace_seconds"_a =
            kDrainSeconds + (limits.timeout + limits.transfer) / std::chrono::seconds(1),
        "image"_a = yaml_string(fleet_.image), "args"_a = args,
        "http_port"_a = server::kDefaultHttpPort, "grpc_port"_a = server::kDefaultGrpcPort,
        "scheme"_a = fleet_.tls_secret ? "HTTPS" : "HTTP", "cpus"_a = fleet_.cpus,
        "requested_cpus"_a =
            std::max(std::floor(100 * fleet_.cpus * component.cpu_share + 1e-6), 1.0) / 100,
        "memory"_a = ceil_div(bytes, kMebibyte),
        "gpu"_a = component.has_gpu ? R"(, nvidia.com/gpu: "1")" : "", "mounts"_a = mounts_,
        "volumes"_a = volumes_, "headless"_a = component.is_headless ? "\n  clusterIP: None" : "");
  }

  const Fleet& fleet_;
  const std::string plan_name_;
  std::vector<std::string> args_;  // Those of every pod, like the next two.
  std::string mounts_;
  std::string volumes_;
};

}  // namespace

std::string format_manifests(const Fleet& fleet) {
  check_names(fleet);
  if (std::ssize(fleet.plan) > kMaxConfigMapBytes) {
    refuse("the plan takes {}, but a ConfigMap holds {}", format_bytes(std::ssize(fleet.plan)),
           format_bytes(kMaxConfigMapBytes));
  }
  const Writer writer(fleet);
  std::string yaml = writer.config_map();
  if (fleet.front_ends == 0) return yaml + writer.whole_servers();
  for (const Fleet::Rank& rank : fleet.ranks) yaml += writer.shard_servers(rank);
  return yaml + writer.front_ends();
}

}  // namespace shardwright::cli
