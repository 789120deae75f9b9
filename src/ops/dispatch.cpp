// The host's part in dispatch: checks, outputs and the description of the call.
#include <algorithm>

#include "ops/operands.hpp"
#include "runtime/failures.hpp"

namespace tokenferry {
namespace {

using protocol::Call;

class Dispatcher {
 public:
  /// Checks everything that does not depend on the number of rows received.
  Dispatcher(Engine::Turn& turn, const Tensor& x, const PlanState& plan, const DispatchOptions& options)
      : turn_(turn),
        check_(turn.check),
        x_(x),
        plan_(plan),
        options_(options),
        blocks_(turn.blocks(options)) {
    check_.tensor("x", x, {}, {Checker::kAny, Checker::kAny});
    check_.require(x.shape[0] == plan.tokens, "the routing has ", plan.tokens, " rows but x has ",
                   x.shape[0]);
    check_dense_rows(check_, "x", x);
    row_bytes_ = check_row_size(check_, "x", x.shape[1], x.dtype);
    read_scales();
    check_weights(check_, "weights", options.weights, plan);
    check_weights(check_, "aux_weights", options.aux_weights, plan);
    check_add_counts(check_, plan, options.add_counts);
    check_.range("source_stride", options.source_stride, 0, kMaxRows / plan.ranks);
    const ReceivedRows rows(check_, plan, options.layout);
    check_.require(!options.scatter_out || (plan.by_expert && !rows.by_expert),
                   "scatter_out needs a by_token transfer on a by_expert plan");
  }

  /// Makes the call. `made` is the plan if it is new, and `choices` are given if this call also makes it.
  Dispatched run(PlanState* made, const Tensor* choices) {
    const ReceivedRows rows(check_, plan_, options_.layout);
    const bool own_layout = rows.by_expert == plan_.by_expert;
    const bool mailbox = options_.mailbox || options_.split;
    Call call = turn_.new_call(choices != nullptr ? protocol::kPlanAndDispatch : protocol::kDispatch);
    plan_.describe(call);
    describe_transfer(turn_, options_, call);
    if (options_.hybrid && !mailbox && turn_.engine.net_context) call.header.flags |= protocol::kHybrid;
    describe_inputs(call);
    if (options_.out) check_out(rows);
    if (options_.scatter_out) describe_scatter(call);

    Dispatched result;
    Outputs outputs;
    Tensor storage;
    if (choices != nullptr) outputs.request(storage, plan_.storage_request());
    request_outputs(outputs, rows, result, options_.origins || (mailbox && made != nullptr && own_layout),
                    !mailbox);
    outputs.allocate(turn_, options_);
    if (choices != nullptr) {
      made->adopt_storage(check_, storage);
      call.plan = storage.as<std::int32_t>();
      describe_routing(call, *choices, options_.add_counts);
    }
    if (made != nullptr && own_layout) made->origins = result.origins;
    const int blocks = describe_outputs(call, rows, result);
    result.ticket = turn_.run(call, blocks, options_.split);
    return result;
  }

 private:
  void read_scales() {
    const auto hidden = static_cast<int>(x_.shape[1]);
    format_ = protocol::RowFormat::verbatim(x_.dtype.bits, options_.scales.dtype.bytes());
    const Tensor& scales = options_.scales;
    if (options_.cast != Cast::kNone) {
      check_.require(x_.dtype == kBFloat16, "x has dtype ", x_.dtype, "; cast needs bfloat16");
      check_.require(!scales, "scales and cast are both given; the cast makes its own scales");
      dtype_ = kFloat8E4M3;
      format_ = protocol::RowFormat::of(options_.cast);
      row_bytes_ = format_.bytes(hidden);
      scale_dtype_ = options_.cast == Cast::kFp8Ue8m0 ? kInt32 : kFloat32;
      scale_count_ = format_.scales(hidden);
    } else if (scales) {
      check_.tensor("scales", scales, {}, {plan_.tokens, Checker::kAny});
      scale_dtype_ = scales.dtype;
      scale_count_ = check_row_size(check_, "scales", scales.shape[1], scales.dtype) / scales.dtype.bytes();
    }
  }

  void check_out(const ReceivedRows& rows) const {
    check_.dtype("out", options_.out, {dtype_});
    check_output_rows(check_, "out", rows.flatten(check_, "out", options_.out, x_.shape[1]));
  }

  void describe_scatter(Call& call) const {
    check_.dtype("scatter_out", options_.scatter_out, {dtype_});
    const ReceivedRows places(check_, plan_, Layout::kByExpert);
    const Tensor flat = places.flatten(check_, "scatter_out", options_.scatter_out, x_.shape[1]);
    check_output_rows(check_, "scatter_out", flat);
    if (flat.span_bytes() == 0) return;
    call.dispatch.scatter = matrix_of(flat);
    call.header.flags |= protocol::kScatters;
  }

  void describe_inputs(Call& call) const {
    protocol::Fingerprint& agreed = call.header.fingerprint;
    agreed.dtype = dtype_word(x_.dtype);
    agreed.hidden = static_cast<int>(x_.shape[1]);
    agreed.cast = static_cast<int>(options_.cast);
    agreed.scale_count = scale_count_;
    agreed.scale_dtype = dtype_word(scale_dtype_);
    agreed.weight_width = options_.weights ? plan_.weight_width() : 0;
    agreed.aux_width = options_.aux_weights ? plan_.weight_width() : 0;
    call.x = matrix_of(x_);
    call.dispatch.scales = matrix_of(options_.scales);
    call.weights = matrix_of(options_.weights);
    call.dispatch.aux_weights = matrix_of(options_.aux_weights);
    call.row_bytes = row_bytes_;
    call.dispatch.format = format_;
    call.dispatch.zero_padding = options_.zero_padding ? 1 : 0;
    call.dispatch.zero_tail = options_.zero_tail ? 1 : 0;
    cut_into_rounds(turn_, {1, 1, std::int64_t{scale_count_} * format_.scale_bytes}, call);
  }

  [[nodiscard]] Tensor shaped_scales(const ReceivedRows& rows) const {
    Tensor scales = rows.shaped(scale_dtype_, scale_count_, plan_.device);
    if (!options_.column_major_scales) return scales;
    if (rows.stride != 0) {
      scales.strides = {scale_count_ * rows.stride, 1, rows.stride};
    } else {
      scales.strides = {1, protocol::round_up<std::int64_t>(rows.count, 4)};
    }
    return scales;
  }

  void request_outputs(Outputs& outputs, const ReceivedRows& rows, Dispatched& result, bool origins,
                       bool shared) const {
    const int device = plan_.device;
    if (options_.out) {
      result.x = options_.out;
    } else {
      outputs.request(result.x, {"x", rows.shaped(dtype_, x_.shape[1], device), shared});
    }
    if (scale_count_ != 0) outputs.request(result.scales, {"scales", shaped_scales(rows), shared});
    if (options_.ids && !rows.by_expert) {
      outputs.request(result.ids, {"ids", rows.shaped(plan_.id_dtype, plan_.top_k, device), shared});
    }
    const Tensor weights = rows.by_expert ? rows.shaped(kFloat32, {}, device)
                                          : rows.shaped(kFloat32, plan_.weight_width(), device);
    if (options_.weights) outputs.request(result.weights, {"weights", weights, shared});
    if (options_.aux_weights) outputs.request(result.aux_weights, {"aux_weights", weights, shared});
    if (options_.sources) {
      outputs.request(
          result.sources,
          {"sources", Tensor::dense(nullptr, kInt32, {plan_.token_rows, plan_.top_k + 2}, device), shared});
    }
    if (origins)
      outputs.request(result.origins,
                      {"origins", Tensor::dense(nullptr, kInt32, {2, rows.count}, device), shared});
  }

  /// Returns the blocks of the call.
  int describe_outputs(Call& call, const ReceivedRows& rows, const Dispatched& result) const {
    Engine& engine = turn_.engine;
    bool reachable = true;
    const auto place = [&](const Tensor& tensor) {
      reachable = reachable && engine.in_arena(tensor);
      return engine.offset_of(tensor);
    };
    protocol::Target& target = call.header.target;
    target.x = place(result.x);
    target.x_step = matrix_of(rows.flatten(check_, "out", result.x, x_.shape[1])).row_step;
    target.scales = place(result.scales);
    if (result.scales) {
      const auto step = [&](int dim) { return result.scales.strides.at(dim) * format_.scale_bytes; };
      target.scale_row_step = step(result.scales.dims - 2);
      target.scale_step = step(result.scales.dims - 1);
      if (rows.stride != 0) target.scale_group_gap = step(0) - rows.stride * step(1);
    }
    target.ids = place(result.ids);
    target.weights = place(result.weights);
    target.aux_weights = place(result.aux_weights);
    target.sources = place(result.sources);
    target.origins = place(result.origins);
    target.id_bytes = plan_.id_dtype.bytes();
    target.source_stride = static_cast<int>(options_.source_stride);
    target.mask_weights = options_.mask_weights ? 1 : 0;
    target.layout_rows = static_cast<int>(rows.count);
    if (options_.sources) call.header.flags |= protocol::kWantsSources;
    return protocol::offer(
        call, engine.settings,
        {engine.net_context.has_value(), reachable, plan_.exact, plan_.max_tokens, blocks_});
  }

  Engine::Turn& turn_;
  const Checker& check_;
  const Tensor& x_;
  const PlanState& plan_;
  const DispatchOptions& options_;
  int blocks_;
  // As the rows travel:
  DType dtype_ = x_.dtype;
  protocol::RowFormat format_{};
  int row_bytes_ = 0;
  DType scale_dtype_;
  int scale_count_ = 0;
};

}  // namespace

Dispatched Group::dispatch(const Tensor& x, const Routing& routing, const DispatchOptions& options) {
  Engine::Turn turn(*engine_, "dispatch", options.stream);
  auto plan = std::make_shared<PlanState>(PlanState::of(turn, routing));
  Dispatcher dispatcher(turn, x, *plan, options);
  if (plan->exact) {
    turn.check.require(!options.split,
                       "split needs a capacity or an expert_stride, since exact sizes wait for every peer");
    plan->make(turn, routing.experts, options.add_counts, options, true);
  }
  Dispatched result = dispatcher.run(plan.get(), plan->exact ? nullptr : &routing.experts);
  result.plan = Plan(std::move(plan));
  return result;
}

Dispatched Group::dispatch(const Tensor& x, const Plan& plan, const DispatchOptions& options) {
  Engine::Turn turn(*engine_, "dispatch", options.stream);
  turn.check.require(!options.add_counts, "add_counts needs a call that plans; this one reuses a plan");
  Dispatched result = Dispatcher(turn, x, PlanState::of(turn, plan), options).run(nullptr, nullptr);
  result.plan = plan;
  return result;
}

}  // namespace tokenferry
