// Combine across nodes. A mailbox call sends rows by mail, and the receiver files them in its mailbox, where
// the sum of one node finds them. Other calls go through the stages of sums.hpp.
#pragma once

#include "kernels/combine/expert_side.hpp"
#include "kernels/combine/token_side.hpp"
#include "kernels/internode/sums.hpp"

namespace tokenferry::protocol::net {

template <class Machine, Element kElement>
class Combine {
 public:
  TF_DEVICE Combine(Exchange<Machine>& ex, const NetContext& context)
      : ex_(ex), m_(ex.m), call_(ex.call), agreed_(ex.agreed), token_(ex), link_(ex, context) {}

  TF_DEVICE void run() {
    const bool by_mail = agreed_.mailbox != 0;
    bool succeeded = true;
    ex_.copy_tables(false);
    m_.sync_block();
    if ((call_.half & kSend) != 0) {
      link_.prepare();
      if (m_.block() == 0) write_header(ex_, verdict_on_rows(ex_));
      if (by_mail) experts().fill_mailboxes([this](int rank) { return link_.context.local(rank); });
      if (by_mail || m_.block() == 0) announce(ex_, by_mail ? m_.blocks() : 1);
      succeeded = link_.send_header([this] { pack_mail(); });
    }
    if ((call_.half & kReceive) != 0) {
      succeeded = succeeded && link_.await_headers() && meet_peers(ex_);
      m_.adopt_acquired();
      succeeded = succeeded && (by_mail ? sum_mail() : sum_in_rounds());
    }
    link_.finish(succeeded);
  }

 private:
  // Not a member: nvcc cannot keep an object that points into itself in registers, and may never finish
  // trying.
  TF_DEVICE ExpertSide<Machine, kElement> experts() { return {ex_, token_}; }

  [[nodiscard]] TF_DEVICE std::byte* mailed_row(std::byte* record) const {
    return record + sizeof(Label) + round_up(4 * agreed_.value_width, kRecordAlignment);
  }

  TF_DEVICE void pack_mail() {
    experts().share_returning_rows({0, 0}, [&](int row, int rank, int token, int column, Piece /*piece*/) {
      if (link_.context.local(rank)) return;
      std::byte** claimed = &at<RowRef>(token_.operands, 0)[1].row;
      m_.sync_warp();
      if (m_.lane() == 0) *claimed = link_.claim_mail(rank);
      m_.sync_warp();
      std::byte* record = *claimed;
      if (record == nullptr) return;
      if (m_.lane() == 0) {
        *at<Label>(record, 0) = {token, column, 0, 0};
        ex_.crossed_bytes += call_.row_bytes;
      }
      copy_floats(m_, call_.combine.values.row(row), call_.combine.values.step, record + sizeof(Label),
                  agreed_.value_width);
      token_.copy(call_.x.row(row), mailed_row(record), {0, call_.row_bytes});
    });
  }

  [[nodiscard]] TF_DEVICE bool sum_mail() {
    const Round round = single_round(ex_, call_.header.tokens);
    link_.share_mail([&](int source, std::byte* mail, Piece piece) {
      const Label label = *at<Label>(mail, 0);
      if (label.token < 0 || label.token >= round.tokens || label.first < 0 || label.first >= agreed_.top_k)
        return link_.refuse(source);
      std::byte* record = round.record(call_.base, label.token);
      token_.copy(mailed_row(mail), row_in(call_, round, record, kMailbox, source, label.first), piece);
      copy_floats(m_, mail + sizeof(Label), 4, values_in(call_, record, source, label.first),
                  agreed_.value_width);
    });
    uint64_t* filed = &link_.progress().call.relayed;
    if (link_.last_at(&link_.progress().arrivals[kRelay][0])) link_.raise(filed, 0);
    if (!link_.await(filed, 0)) return false;
    const Schedule schedule = Schedule::across_nodes(call_);
    m_.set_streaming(round.tokens <= call_.small_batch_tokens);
    TokenSide<Machine, kElement>(ex_, token_, schedule).sum_round(round);
    return true;
  }

  [[nodiscard]] TF_DEVICE bool sum_in_rounds() {
    const RoundLoop<Machine> loop(link_, token_);
    Sums<Machine, kElement> sums(link_, loop, token_);
    return loop.run(sums);
  }

  Exchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  const Fingerprint& agreed_;
  TokenRoutes<Machine> token_;

  const Link<Machine> link_;
};

}  // namespace tokenferry::protocol::net
