// Dispatch across nodes. A record is a Label followed by the record that one node uses, so the receiver takes
// it as it would from a mailbox.
#pragma once

#include "kernels/dispatch/mailbox.hpp"
#include "kernels/dispatch/staged.hpp"
#include "kernels/dispatch/unused_rows.hpp"
#include "kernels/internode/round_loop.hpp"
#include "kernels/plan/tables.hpp"

namespace tokenferry::protocol::net {

template <class Machine, Encoding kEncoding>
class Dispatch {
 public:
  TF_DEVICE Dispatch(Exchange<Machine>& ex, const NetContext& context)
      : ex_(ex),
        m_(ex.m),
        call_(ex.call),
        token_(ex),
        mover_(m_, call_, at<RowRef>(token_.operands, 0), token_.cast_scales),
        link_(ex, context) {}

  TF_DEVICE void run() {
    bool succeeded = true;
    if ((call_.half & kSend) != 0) {
      link_.prepare();
      succeeded = begin_dispatch(token_, mover_) && link_.send_header([this] { pack_mail(); });
    }
    if ((call_.half & kReceive) != 0) {
      if (!ex_.plans()) ex_.copy_tables(false);
      succeeded =
          succeeded && link_.await_headers() && (ex_.plans() ? TableBuilder(ex_).run() : meet_peers(ex_));
      if (succeeded) {
        succeeded = transfer();
      } else {
        clear_ids(m_, call_, 0);
      }
    }
    link_.finish(succeeded);
  }

 private:
  struct Stages {
    static constexpr bool kCloses = false;
    Dispatch& dispatch;
    const RoundLoop<Machine>& loop;

    TF_DEVICE void open(const Round& round, int item) { dispatch.pack(loop, round, item); }
    TF_DEVICE void serve(const Round& round, int source, const Inbound& /*inbound*/, std::byte* record) {
      dispatch.unpack(round, source, record);
    }
  };

  TF_DEVICE bool transfer() {
    m_.adopt_acquired();
    if (ex_.agreed.mailbox != 0) {
      read_mail();
    } else {
      const RoundLoop<Machine> loop(link_, token_);
      Stages stages{*this, loop};
      if (!loop.run(stages)) return false;
    }
    fill_unused_rows(ex_);
    return true;
  }

  /// Copies each token's record from this rank's mailbox to the mail for each rank on another node.
  TF_DEVICE void pack_mail() {
    const Round round = single_round(ex_, call_.header.tokens);
    const auto bytes = static_cast<int>(mail_record_bytes(call_) - int64_t{sizeof(Label)});
    m_.release_scratch();
    m_.sync_block();
    WarpScheduler(m_).share(round.tokens, {0, 0}, 0, [&](int token, Piece /*piece*/) {
      std::byte* record = round.record(call_.base, token);
      int places = 0;
      m_.sync_warp();
      TF_ROLLED
      for (int first = 0; first < token_.count; first += Machine::kLanes) {
        const int column = first + m_.lane();
        const Route route = at<Route>(record, 0)[lesser(column, token_.count - 1)];
        const bool leaves = route.expert >= 0 && route.lead == column && !link_.context.local(route.rank);
        std::byte* mail = leaves ? link_.claim_mail(route.rank) : nullptr;
        const int place = m_.append(mail != nullptr, places);
        if (mail == nullptr) continue;
        *at<Label>(mail, 0) = {token, 0, 0, 0};
        mover_.refs[place].row = mail + sizeof(Label);
      }
      m_.sync_warp();
      if (places != 0) m_.copy(record, mover_.refs, places, {0, bytes});
    });
  }

  TF_DEVICE void read_mail() {
    const Round round = single_round(ex_, 0);
    const int first = link_.context.first;
    link_.share_lists(
        link_.context.size, round.slice, 0,
        [&](int local) { return static_cast<uint32_t>(ex_.peers[first + local].tokens); },
        [&](int local) { return first + local; },
        [&](int /*local*/, int source, int token, Piece piece) {
          deliver(round, source, token, round.record(ex_.base(source), token), piece);
        });
    link_.share_mail([&](int source, std::byte* record, Piece /*piece*/) { unpack(round, source, record); });
  }

  TF_DEVICE void pack(const RoundLoop<Machine>& loop, const Round& round, int item) {
    const int token = round.first_token + item;
    token_.locate_own(token);
    int32_t* destinations = token_.keys;
    TF_ROLLED
    for (int column = m_.lane(); column < token_.used; column += Machine::kLanes) {
      // A token whose rows were dropped may still have an entry in `sources`.
      const int rank = token_.routes[column].rank;
      const bool wanted =
          token_.row(column) >= 0 || (token_.token_rows[column] >= 0 && ex_.has(rank, kWantsSources));
      destinations[column] = wanted ? loop.forwarders.destination_of(rank) : -1;
    }
    const int places = token_.select([&](int column) {
      bool first = destinations[column] >= 0;
      for (int earlier = 0; earlier < column; ++earlier)
        first &= destinations[earlier] != destinations[column];
      return first;
    });
    if (places == 0) return;
    TF_ROLLED
    for (int place = m_.lane(); place < places; place += Machine::kLanes) {
      const int destination = destinations[token_.list[place]];
      // Rows have their final places already, so the order within a channel does not matter.
      std::byte* record =
          loop.request(round, destination, Machine::add(&loop.filled(round, destination)->records, 1));
      *at<Label>(record, 0) = {token, 0, 0, 0};
      mover_.refs[place] = round.ref(call_, record + sizeof(Label));
    }
    m_.sync_warp();
    mover_.move_own(token, places, round.slice);
    TF_ROLLED
    for (int place = 0; place < places; ++place)
      publish_token(token_, token, mover_.refs[place].scales - call_.record.extras, true);
  }

  [[nodiscard]] TF_DEVICE bool in_range(int source, std::byte* record) const {
    const int token = at<Label>(record, 0)->token;
    bool wrong = token < 0 || token >= ex_.peers[source].tokens;
    TF_ROLLED
    for (int column = m_.lane(); column < token_.count; column += Machine::kLanes) {
      const Route route = at<Route>(record, sizeof(Label))[column];
      if (route.expert < 0) continue;
      wrong |= route.expert >= ex_.agreed.experts || route.rank != call_.placement.rank_of(route.expert) ||
               route.lead > column || route.twin > column || (route.token_ordinal | route.expert_ordinal) < 0;
    }
    return !m_.any_in_warp(wrong);
  }

  TF_DEVICE void unpack(const Round& round, int source, std::byte* record) {
    if (!link_.context.local(source) && !in_range(source, record)) return link_.refuse(source);
    deliver(round, source, at<Label>(record, 0)->token, record + sizeof(Label),
            {round.slice.begin, round.slice.end, true});
  }

  TF_DEVICE void deliver(const Round& round, int source, int token, std::byte* record, Piece piece) {
    receive_token(ex_, token_, mover_, Schedule::across_nodes(call_),
                  {source, token, record, round.ref(call_, record)}, piece);
  }

  Exchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  TokenRoutes<Machine> token_;
  const RowMover<Machine, kEncoding> mover_;
  const Link<Machine> link_;
};

}  // namespace tokenferry::protocol::net
