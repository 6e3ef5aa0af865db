/* The MPI side of rma-bench's collectives and small programs, which produce and consume their data.
 *
 *     mpi_apps KERNEL[:WAY] SIZE
 *
 * Ways: transpose: p2p, alltoall, get, shared (one host only); sort: p2p, counts; stencil-x and -z: p2p, pscw.
 * Build with -O3 -fno-tree-loop-distribution, or gcc draws each key twice. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ALL MPI_COMM_WORLD
#define APART __attribute__((noinline))
#define IS(a, b) (strcmp(a, b) == 0)

static int me, n, right;
static double result;
static const char *kernel, *way;
static size_t size;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

static void *zeroed(size_t bytes) {
    bytes = (bytes + 64) / 64 * 64;
    return memset(aligned_alloc(64, bytes), 0, bytes);
}

static int by_time(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Doubles the steps of a block until that takes 20 ms, and then keeps the median of seven blocks. */
static uint64_t measure(void (*step)(uint64_t)) {
    uint64_t steps = 1, done = 1;
    double blocks[7];
    step(0);
    for (int kept = 0; kept < 7;) {
        MPI_Barrier(ALL);
        double took = now();
        for (uint64_t i = done; i < done + steps; i++) step(i);
        done += steps;
        took = now() - took;
        MPI_Allreduce(MPI_IN_PLACE, &took, 1, MPI_DOUBLE, MPI_MAX, ALL);
        if (kept == 0 && (took < 2e7 || done < 3)) steps *= took < 2e7 ? 2 : 1;
        else blocks[kept++] = took / steps;
    }
    qsort(blocks, 7, sizeof *blocks, by_time);
    result = blocks[3];
    return done;
}

/* Transpose */

static struct { size_t side; double *a, *b, *out, *back; MPI_Win win; MPI_Datatype square; } t;

APART static void add_turned(double *restrict to, size_t to_row, const double *restrict from, size_t from_row, size_t side) {
    for (size_t i0 = 0; i0 < side; i0 += 8)
        for (size_t j0 = 0; j0 < side; j0 += 8)
            for (size_t i = i0; i < (side < i0 + 8 ? side : i0 + 8); i++)
                for (size_t j = j0; j < (side < j0 + 8 ? side : j0 + 8); j++)
                    to[i * to_row + j] += from[j * from_row + i];
}

static void pack(double *to, const double *from) {
    for (size_t i = 0; i < t.side; i++) memcpy(to + i * t.side, from + i * size, t.side * 8);
}

static void transpose_step(uint64_t step) {
    size_t side = t.side, square = side * side;
    if (IS(way, "alltoall")) {
        for (int r = 0; r < n; r++) pack(t.out + r * square, t.a + r * side);
        MPI_Alltoall(t.out, square, MPI_DOUBLE, t.back, square, MPI_DOUBLE, ALL);
        for (int r = 0; r < n; r++) add_turned(t.b + r * side, size, t.back + r * square, side, side);
    } else if (IS(way, "p2p")) {
        for (int k = 1; k < n; k++) {
            int to = (me + k) % n, from = (me + n - k) % n;
            MPI_Request both[2];
            MPI_Irecv(t.back, square, MPI_DOUBLE, from, 1, ALL, &both[0]);
            pack(t.out, t.a + to * side);
            MPI_Isend(t.out, square, MPI_DOUBLE, to, 1, ALL, &both[1]);
            if (k == 1) add_turned(t.b + me * side, size, t.a + me * side, size, side);
            MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
            add_turned(t.b + from * side, size, t.back, side, side);
        }
    } else if (IS(way, "get")) {
        MPI_Win_fence(MPI_MODE_NOPUT | MPI_MODE_NOPRECEDE, t.win);
        for (int k = 1; k < n; k++)
            MPI_Get(t.back + k * square, square, MPI_DOUBLE, (me + k) % n, me * side, 1, t.square, t.win);
        add_turned(t.b + me * side, size, t.a + me * side, size, side);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, t.win);
        for (int k = 1; k < n; k++) add_turned(t.b + (me + k) % n * side, size, t.back + k * square, side, side);
    } else {
        MPI_Win_fence(0, t.win);
        for (int k = 0; k < n; k++) {
            MPI_Aint bytes;
            int unit, from = (me + k) % n;
            double *theirs;
            MPI_Win_shared_query(t.win, from, &bytes, &unit, &theirs);
            add_turned(t.b + from * side, size, theirs + me * side, size, side);
        }
        MPI_Win_fence(0, t.win);
    }
    for (size_t i = 0; i < side * size; i++) t.a[i] += 1;
}

static void transpose(void) {
    size_t side = t.side = size / n, bytes = side * size * 8;
    t.win = MPI_WIN_NULL;
    if (IS(way, "shared")) MPI_Win_allocate_shared(bytes, 8, MPI_INFO_NULL, ALL, &t.a, &t.win);
    else if (IS(way, "get")) MPI_Win_allocate(bytes, 8, MPI_INFO_NULL, ALL, &t.a, &t.win);
    else t.a = zeroed(bytes);
    t.b = zeroed(bytes), t.out = zeroed(bytes), t.back = zeroed(bytes);
    MPI_Type_vector(side, side, size, MPI_DOUBLE, &t.square);
    MPI_Type_commit(&t.square);
    for (size_t i = 0; i < side * size; i++) t.a[i] = me * side * size + i;
    uint64_t steps = measure(transpose_step);
    for (size_t i = 0; i < side * size; i++)
        right &= t.b[i] == (double)(steps * (i % size * size + me * side + i / size) + steps * (steps - 1) / 2);
    if (t.win == MPI_WIN_NULL) free(t.a);
    else MPI_Win_free(&t.win);
    MPI_Type_free(&t.square);
    free(t.b), free(t.out), free(t.back);
}

/* Bucket sort */

enum { KEY_BITS = 14 };
static struct { uint32_t *keys, *grouped, *room, counts[1 << KEY_BITS]; uint64_t sum; } s;

APART static uint64_t deal(uint64_t state, uint32_t *restrict keys, uint32_t *restrict grouped, size_t *restrict starts) {
    uint64_t sum = 0;
    size_t next[n], len = size;
    uint32_t span = (uint32_t)n << KEY_BITS;
    memset(starts, 0, (n + 1) * sizeof *starts);
    for (size_t i = 0; i < len; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        keys[i] = (uint32_t)(state >> 40) % span >> (~state >> 38 & ~state >> 39 & 1);
        starts[(keys[i] >> KEY_BITS) + 1]++;
        sum += keys[i];
    }
    for (int r = 0; r < n; r++) starts[r + 1] += next[r] = starts[r];
    for (size_t i = 0; i < len; i++) grouped[next[keys[i] >> KEY_BITS]++] = keys[i];
    return sum;
}

APART static void tally(const uint32_t *restrict keys, size_t len) {
    for (size_t i = 0; i < len; i++) s.counts[keys[i] % (1 << KEY_BITS)]++;
}

static void sort_step(uint64_t step) {
    size_t starts[n + 1];
    s.sum = deal(step * 1000 + me, s.keys, s.grouped, starts);
    memset(s.counts, 0, sizeof s.counts);
    if (IS(way, "p2p")) {
        MPI_Request requests[2 * n];
        MPI_Status statuses[2 * n];
        for (int k = 1; k < n; k++) {
            int r = (me + k) % n;
            MPI_Irecv(s.room + k * size, size, MPI_UINT32_T, r, 2, ALL, &requests[2 * k]);
            MPI_Isend(s.grouped + starts[r], starts[r + 1] - starts[r], MPI_UINT32_T, r, 2, ALL, &requests[2 * k + 1]);
        }
        tally(s.grouped + starts[me], starts[me + 1] - starts[me]);
        MPI_Waitall(2 * n - 2, requests + 2, statuses + 2);
        for (int k = 1, len; k < n; k++) {
            MPI_Get_count(&statuses[2 * k], MPI_UINT32_T, &len);
            tally(s.room + k * size, len);
        }
    } else {
        int out[n], from[n], back[n], to[n + 1];
        for (int r = 0; r < n; r++) from[r] = starts[r], out[r] = starts[r + 1] - starts[r];
        MPI_Alltoall(out, 1, MPI_INT, back, 1, MPI_INT, ALL);
        to[0] = 0;
        for (int r = 0; r < n; r++) to[r + 1] = to[r] + back[r];
        MPI_Alltoallv(s.grouped, out, from, MPI_UINT32_T, s.room, back, to, MPI_UINT32_T, ALL);
        tally(s.room, to[n]);
    }
}

static void sort(void) {
    s.keys = zeroed(size * 4), s.grouped = zeroed(size * 4), s.room = zeroed(n * size * 4);
    measure(sort_step);
    uint64_t excess = -s.sum;
    for (uint64_t i = 0; i < 1 << KEY_BITS; i++) excess += s.counts[i] * (((uint64_t)me << KEY_BITS) + i);
    MPI_Allreduce(MPI_IN_PLACE, &excess, 1, MPI_UINT64_T, MPI_SUM, ALL);
    right = excess == 0;
    free(s.keys), free(s.grouped), free(s.room);
}

/* Stencil */

static struct { int fast, peers[2]; double *grids[2], *out[2], *back[2]; MPI_Win wins[2]; MPI_Group group; MPI_Datatype face; } c;

APART static void relax(double *restrict to, const double *restrict from, size_t first, size_t end) {
    size_t e = size + 2, x0 = c.fast ? 1 : first, x1 = c.fast ? e - 1 : end, z0 = c.fast ? first : 1, z1 = c.fast ? end : e - 1;
    for (size_t x = x0; x < x1; x++)
        for (size_t y = 1; y < e - 1; y++)
            for (size_t i = (x * e + y) * e + z0; i < (x * e + y) * e + z1; i++)
                to[i] = 0.125 * (from[i - 1] + from[i + 1] + from[i - e] + from[i + e] + from[i - e * e] + from[i + e * e]) + 1;
}

static size_t corner(size_t layer) {
    size_t e = size + 2;
    return c.fast ? (e + 1) * e + layer : (layer * e + 1) * e + 1;
}

APART static void face(double *restrict grid, size_t layer, double *restrict packed, int outwards) {
    size_t side = size, e = side + 2;
    for (size_t p = 0; p < side; p++, packed += side) {
        double *row = grid + corner(layer) + p * (c.fast ? e * e : e);
        if (!c.fast) memcpy(outwards ? packed : row, outwards ? row : packed, side * 8);
        else if (outwards) for (size_t q = 0; q < side; q++) packed[q] = row[q * e];
        else for (size_t q = 0; q < side; q++) row[q * e] = packed[q];
    }
}

static void stencil_step(uint64_t step) {
    double *from = c.grids[step % 2], *to = c.grids[1 - step % 2];
    size_t edges[2] = {1, size}, ghosts[2] = {0, size + 1}, area = size * size;
    if (IS(way, "pscw")) { /* from grid to grid, with no packing */
        MPI_Win win = c.wins[step % 2];
        MPI_Win_post(c.group, 0, win), MPI_Win_start(c.group, 0, win);
        for (int k = 0; k < 2; k++) MPI_Put(from + corner(edges[k]), 1, c.face, c.peers[k], corner(ghosts[1 - k]), 1, c.face, win);
        MPI_Win_complete(win), MPI_Win_wait(win);
        relax(to, from, 1, size + 1);
        return;
    }
    MPI_Request requests[4];
    for (int k = 0; k < 2; k++) MPI_Irecv(c.back[k], area, MPI_DOUBLE, c.peers[k], k, ALL, &requests[k]);
    for (int k = 0; k < 2; k++) face(from, edges[k], c.out[k], 1);
    for (int k = 0; k < 2; k++) MPI_Isend(c.out[k], area, MPI_DOUBLE, c.peers[k], 1 - k, ALL, &requests[2 + k]);
    relax(to, from, 2, size);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    for (int k = 0; k < 2; k++) {
        face(from, ghosts[k], c.back[k], 0);
        relax(to, from, edges[k], edges[k] + 1);
    }
}

static void stencil(void) {
    size_t e = size + 2, bytes = e * e * e * 8, area = size * size;
    int windows = IS(way, "pscw");
    c.fast = IS(kernel, "stencil-z"), c.peers[0] = (me + n - 1) % n, c.peers[1] = (me + 1) % n;
    for (int k = 0; k < 2; k++) {
        if (windows) MPI_Win_allocate(bytes, 8, MPI_INFO_NULL, ALL, &c.grids[k], &c.wins[k]), memset(c.grids[k], 0, bytes);
        else c.grids[k] = zeroed(bytes);
        c.out[k] = zeroed(area * 8), c.back[k] = zeroed(area * 8);
    }
    MPI_Group everyone;
    MPI_Comm_group(ALL, &everyone);
    MPI_Group_incl(everyone, c.peers[0] == c.peers[1] ? 1 : 2, c.peers, &c.group);
    MPI_Type_create_subarray(3, (int[]){e, e, e}, (int[]){c.fast ? size : 1, size, c.fast ? 1 : size}, (int[3]){0}, MPI_ORDER_C, MPI_DOUBLE, &c.face);
    MPI_Type_commit(&c.face);
    double *last = c.grids[measure(stencil_step) % 2];
    face(last, size / 2, c.back[0], 1);
    for (int k = 0; k < 2; k++) {
        face(last, k ? size : 1, c.out[0], 1);
        right &= memcmp(c.out[0], c.back[0], area * 8) == 0;
    }
    for (int k = 0; k < 2; k++) {
        if (windows) MPI_Win_free(&c.wins[k]);
        else free(c.grids[k]);
        free(c.out[k]), free(c.back[k]);
    }
    MPI_Type_free(&c.face), MPI_Group_free(&c.group), MPI_Group_free(&everyone);
}

/* C += A B in tiles that are spread over the ranks. A shared counter deals out the work, as in Global Arrays. */

enum { TILES = 4, TASKS = TILES * TILES, A = 0, B = TASKS, C = 2 * TASKS };
static struct { double *a[2], *b[2], *c; MPI_Win tiles, counter; } g;

static int owner(int tile) { return (tile / TILES + tile % TILES) % n; }

APART static void multiply(double *restrict to, const double *restrict a, const double *restrict b, size_t side) {
    for (size_t i = 0; i < side; i++)
        for (size_t k = 0; k < side; k++)
            for (size_t j = 0; j < side; j++) to[i * side + j] += a[i * side + k] * b[k * side + j];
}

static void fetch(int task, int k, MPI_Request both[2]) {
    int area = size * size, a = task / TILES * TILES + k, b = k * TILES + task % TILES;
    MPI_Rget(g.a[k % 2], area, MPI_DOUBLE, owner(a), (A + a) * area, area, MPI_DOUBLE, g.tiles, &both[0]);
    MPI_Rget(g.b[k % 2], area, MPI_DOUBLE, owner(b), (B + b) * area, area, MPI_DOUBLE, g.tiles, &both[1]);
}

static void tiles_step(uint64_t step) {
    for (int area = size * size;;) {
        uint64_t one = 1, task;
        MPI_Request both[2];
        MPI_Fetch_and_op(&one, &task, MPI_UINT64_T, 0, 0, MPI_SUM, g.counter);
        MPI_Win_flush(0, g.counter);
        task -= step * (TASKS + n);
        if (task >= TASKS) break;
        fetch(task, 0, both);
        MPI_Win_flush_local_all(g.tiles);
        memset(g.c, 0, area * 8);
        for (int k = 0; k < TILES; k++) {
            MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
            if (k + 1 < TILES) fetch(task, k + 1, both);
            multiply(g.c, g.a[k % 2], g.b[k % 2], size);
        }
        MPI_Accumulate(g.c, area, MPI_DOUBLE, owner(task), (C + task) * area, area, MPI_DOUBLE, MPI_SUM, g.tiles);
    }
    MPI_Win_flush_all(g.tiles);
    MPI_Barrier(ALL);
}

static void tiles(void) {
    size_t area = size * size;
    double *ours;
    uint64_t *dealt;
    MPI_Win_allocate(3 * TASKS * area * 8, 8, MPI_INFO_NULL, ALL, &ours, &g.tiles);
    MPI_Win_allocate(8, 8, MPI_INFO_NULL, ALL, &dealt, &g.counter);
    for (size_t i = 0; i < 3 * TASKS * area; i++) ours[i] = i / area < C ? i / area + 1 : 0;
    for (int k = 0; k < 2; k++) g.a[k] = zeroed(area * 8), g.b[k] = zeroed(area * 8);
    g.c = zeroed(area * 8), *dealt = 0;
    MPI_Barrier(ALL);
    MPI_Win_lock_all(0, g.tiles), MPI_Win_lock_all(0, g.counter);
    uint64_t steps = measure(tiles_step);
    MPI_Win_unlock_all(g.tiles), MPI_Win_unlock_all(g.counter);
    for (int task = 0; task < TASKS; task++) {
        double sum = 0;
        for (int k = 0; k < TILES; k++) sum += (A + task / TILES * TILES + k + 1) * (B + k * TILES + task % TILES + 1);
        for (size_t i = 0; i < area && owner(task) == me; i++) right &= ours[(C + task) * area + i] == sum * size * steps;
    }
    MPI_Win_free(&g.tiles), MPI_Win_free(&g.counter);
}

/* One lap of a counter round the ring, with each rank polling its own word */

static MPI_Win word;

static void flag_step(uint64_t step) {
    uint64_t lap = step + 1, seen = 0;
    for (int half = 0; half < 2; half++) {
        if ((me == 0) == (half == 0)) {
            MPI_Accumulate(&lap, 1, MPI_UINT64_T, (me + 1) % n, 0, 1, MPI_UINT64_T, MPI_REPLACE, word);
            MPI_Win_flush((me + 1) % n, word);
        } else while (seen < lap) {
            MPI_Fetch_and_op(NULL, &seen, MPI_UINT64_T, me, 0, MPI_NO_OP, word);
            MPI_Win_flush(me, word);
        }
    }
}

static void flag(void) {
    uint64_t *own;
    MPI_Win_allocate(8, 8, MPI_INFO_NULL, ALL, &own, &word);
    *own = 0;
    MPI_Barrier(ALL);
    MPI_Win_lock_all(0, word);
    measure(flag_step);
    MPI_Win_unlock_all(word);
    MPI_Win_free(&word);
}

/* Collectives */

static double *data, *other;
static size_t len;

static uint64_t bits(double x) {
    uint64_t word;
    return memcpy(&word, &x, 8), word;
}

static void fill(double *to, size_t count, double value) {
    for (size_t i = 0; i < count; i++) to[i] = value;
}

APART static uint64_t digest(const double *from, size_t count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) sum += bits(from[i]);
    return sum;
}

static uint64_t each(uint64_t step) {
    uint64_t sum = 0;
    for (int r = 0; r < n; r++) sum += bits(step + r) * len;
    return sum;
}

static void barrier_step(uint64_t step) { MPI_Barrier(ALL); }

static void allreduce_step(uint64_t step) {
    fill(data, len, step + me);
    MPI_Allreduce(MPI_IN_PLACE, data, len, MPI_DOUBLE, MPI_SUM, ALL);
    right &= digest(data, len) == bits(step * n + n * (n - 1) / 2) * len;
}

static void bcast_step(uint64_t step) {
    if (me == (int)(step % n)) fill(data, len, step);
    MPI_Bcast(data, len, MPI_DOUBLE, step % n, ALL);
    right &= digest(data, len) == bits(step) * len;
}

static void allgather_step(uint64_t step) {
    fill(data + me * len, len, step + me);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data, len, MPI_DOUBLE, ALL);
    right &= digest(data, n * len) == each(step);
}

static void alltoall_step(uint64_t step) {
    fill(data, n * len, step + me);
    MPI_Alltoall(data, len, MPI_DOUBLE, other, len, MPI_DOUBLE, ALL);
    right &= digest(other, n * len) == each(step);
}

static void collective(void) {
    len = size / 8, data = zeroed(n * size), other = zeroed(n * size);
    if (IS(kernel, "barrier")) measure(barrier_step);
    else if (IS(kernel, "allreduce")) measure(allreduce_step);
    else if (IS(kernel, "broadcast")) measure(bcast_step);
    else if (IS(kernel, "allgather")) measure(allgather_step);
    else if (IS(kernel, "alltoall")) measure(alltoall_step);
    else MPI_Abort(ALL, 2);
    free(data), free(other);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(ALL, &me), MPI_Comm_size(ALL, &n);
    if (argc != 3) MPI_Abort(ALL, 2);
    char *name = strdup(argv[1]), *colon = strchr(name, ':');
    if (colon) *colon = 0;
    kernel = name, way = colon ? colon + 1 : "p2p", size = atol(argv[2]), right = 1;
    if (IS(kernel, "transpose")) transpose();
    else if (IS(kernel, "sort")) sort();
    else if (IS(kernel, "tiles")) tiles();
    else if (IS(kernel, "flag")) flag();
    else if (IS(kernel, "stencil-x") || IS(kernel, "stencil-z")) stencil();
    else collective();
    if (!right) MPI_Abort(ALL, 1);
    if (me == 0) printf("{\"kernel\":\"%s\",\"size\":%zu,\"value\":%.0f,\"unit\":\"ns\"}\n", argv[1], size, result);
    return MPI_Finalize();
}
