/* The handshake of src/algorithms/low_latency, its packets (src/comm/packets.hpp), and its fall-back.
 *
 * In a call that is not split, a rank chooses alone: it sends its rows as packets, offers them in place, or takes
 * the throughput algorithm (FALL_BACKS times in all). The calls in the bit mask SPLIT are split on all ranks, and
 * two may be in flight. Any wait may time out, TIMEOUTS times in all. Tags wrap after 8 calls instead of 2^32. A
 * packet is modelled by the epoch that wrote it: readers see only its tag, and the assertions see the rest.
 *
 * Checked: no rank waits for ever; a call that succeeds read only its own headers and rows; all ranks that
 * finish a call did so in the same way; and only a timeout makes calls fail.
 *
 * Not modelled: blocks within a rank, masks, and memory order. Pushed rows wait for the same signals as rows in
 * place. The throughput algorithm and split calls are only their handshake, which handshake.pml has in full.
 */

#ifndef RANKS
#define RANKS 2
#endif
#ifndef CALLS
#define CALLS 5
#endif
#ifndef SLOTS
#define SLOTS 4 /* kCallSlots */
#endif
#ifndef ROW_SLOTS
#define ROW_SLOTS 2 /* kPacketRowSlots */
#endif
#ifndef FALL_BACKS
#define FALL_BACKS 0
#endif
#ifndef TIMEOUTS
#define TIMEOUTS 0
#endif
#ifndef SPLIT
#define SPLIT 0
#endif

#define PACKETS 1
#define IN_PLACE 2
#define THROUGHPUT 3

#define TAG(e) ((e) == 0 -> 0 : ((e) + 4) % 8) /* tag_of; epoch 0 stands for fresh memory. */
#define WIPES(e) (TAG(e) < 4)                /* wipes_packets */
#define IS_SPLIT(e) ((SPLIT >> (e)) & 1)
#define AT(owner, e, from) ((owner * SLOTS + (e) % SLOTS) * RANKS + from)
#define ROW(owner, e, from) AT(owner, (e) % ROW_SLOTS, from)
#define CELLS (RANKS * SLOTS * RANKS)
/* With two ranks, both are the one peer. */
#define FIRST ((me + 1) % RANKS)
#define SECOND ((me + RANKS - 1) % RANKS)

byte header[CELLS], offer[CELLS], row[CELLS], ready[CELLS], arrived[CELLS];
byte has_read[RANKS * RANKS], gave_up[RANKS * RANKS];
byte input[RANKS];
byte way[CALLS + 1];
byte fall_backs, timeouts;

#define HAS(packets, e, peer) (TAG(packets[AT(me, e, peer)]) == TAG(e))
#define BOTH_HAVE(packets, e) (HAS(packets, e, FIRST) && HAS(packets, e, SECOND))
#define BOTH_ARE(packets, e) (packets[AT(me, e, FIRST)] == e && packets[AT(me, e, SECOND)] == e)
#define ANY_OFFERS(e, which) (own == which || offer[AT(me, e, FIRST)] == which || offer[AT(me, e, SECOND)] == which)
#define ANY_LEFT(e) (gave_up[me * RANKS + FIRST] >= e || gave_up[me * RANKS + SECOND] >= e)

#ifdef ROWS_BEFORE_RECEIVE
#define MAY_SEND_ROWS true
#else
#define MAY_SEND_ROWS (older == 0) /* Control::unreceived */
#endif

#define await(condition, e) \
  if \
  :: failed \
  :: !failed && (condition) \
  :: !failed && !(condition) && ANY_LEFT(e) -> failed = true \
  :: !failed && !(condition) && timeouts < TIMEOUTS -> timeouts++; failed = true \
  fi

inline post(peer, e) { d_step { header[AT(peer, e, me)] = e; offer[AT(peer, e, me)] = own } }

inline post_headers(e) {
  post(FIRST, e);
#if RANKS > 2
  post(SECOND, e);
#endif
}

#define tell_both(packets, e) d_step { packets[AT(FIRST, e, me)] = e; packets[AT(SECOND, e, me)] = e }

/* The first half of a split call too. */
inline begin_throughput(e) {
  own = THROUGHPUT;
  post_headers(e);
  tell_both(arrived, e)
}

inline finish(e, taken) {
  d_step {
    assert(failed || !foreign);
    assert(!failed || timeouts > 0);
    if
    :: failed -> gave_up[FIRST * RANKS + me] = e; gave_up[SECOND * RANKS + me] = e
    :: else -> assert(way[e] == 0 || way[e] == taken); way[e] = taken
    fi;
#ifndef NO_WIPE
    for (i : 0 .. RANKS - 1) {
      if
      :: WIPES(e) -> header[AT(me, e, i)] = 0; row[ROW(me, e, i)] = 0; ready[AT(me, e, i)] = 0
      :: else
      fi
    }
#endif
    input[me] = 0;
    failed = false;
    foreign = false;
    own = 0;
    i = 0;
    e = 0
  }
}

inline end_throughput(e) {
  await(BOTH_ARE(arrived, e), e);
  finish(e, THROUGHPUT)
}

inline whole(e) {
  atomic {
    input[me] = e;
    if
    :: WIPES(e) || ANY_LEFT(e) -> own = THROUGHPUT
    :: else ->
       if
       :: MAY_SEND_ROWS -> own = PACKETS
       :: own = IN_PLACE
       :: fall_backs < FALL_BACKS -> fall_backs++; own = THROUGHPUT
       fi
    fi
  }
  post_headers(e);
  if
  :: own == PACKETS -> d_step { row[ROW(FIRST, e, me)] = e; row[ROW(SECOND, e, me)] = e }
  :: own == IN_PLACE -> tell_both(ready, e)
  :: else
  fi;
  await(own == THROUGHPUT || BOTH_HAVE(header, e), e);
  if
  :: failed -> finish(e, PACKETS)
#ifdef NO_FALL_BACK
  :: !failed && own == THROUGHPUT ->
#else
  :: !failed && ANY_OFFERS(e, THROUGHPUT) ->
#endif
     /* A rank that sent packets tries the next way before it falls back. */
     if :: own == PACKETS -> tell_both(ready, e) :: else fi;
     begin_throughput(e);
     end_throughput(e)
  :: else ->
     if
     :: ANY_OFFERS(e, IN_PLACE) ->
#ifndef NO_LATE_READY
        if :: own == PACKETS -> tell_both(ready, e) :: else fi;
#endif
        await(BOTH_HAVE(ready, e), e);
        d_step {
          foreign = !BOTH_ARE(ready, e) || input[FIRST] != e || input[SECOND] != e;
          if
          :: !failed -> has_read[FIRST * RANKS + me] = e; has_read[SECOND * RANKS + me] = e
          :: else
          fi;
#ifndef NO_PEERS_STAYED
          failed = failed || ANY_LEFT(e)
#endif
        }
#ifndef NO_AWAIT_DONE
        await(has_read[me * RANKS + FIRST] == e && has_read[me * RANKS + SECOND] == e, e);
#endif
        finish(e, IN_PLACE)
     :: else ->
        atomic {
          await(TAG(row[ROW(me, e, FIRST)]) == TAG(e) && TAG(row[ROW(me, e, SECOND)]) == TAG(e), e);
          foreign = row[ROW(me, e, FIRST)] != e || row[ROW(me, e, SECOND)] != e
        }
        finish(e, PACKETS)
     fi
  fi
}

active [RANKS] proctype rank() {
  byte me = _pid;
  byte sent, own, i;
  byte older, newer; /* The calls in flight, or 0. */
  bool failed, foreign;

  do
  :: older != 0 -> end_throughput(older)
  :: newer != 0 -> end_throughput(newer)
  /* A call is sent only when the one before the last has been received. */
  :: older == 0 && sent < CALLS ->
     d_step { sent++; older = newer; newer = sent }
     if
     :: IS_SPLIT(sent) -> begin_throughput(newer); own = 0
     :: else -> whole(newer)
     fi
  :: older == 0 && newer == 0 && sent == CALLS -> break
  od
}
