// Open MPI jobs. Every rank runs the case, and then an MPI_Allreduce. Build with -g -O0 -rdynamic.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CELLS (1 << 20)

static int rank, size, odd;
static double quiet_s, field[CELLS];

static void relax(void) {
    for (int i = 1; i < CELLS - 1; i++) field[i] = (field[i - 1] + field[i + 1] + 1) / 3;
}

// Hangs

void wrong_tag(void) {
    if (rank == odd - 1) MPI_Send(field, 1, MPI_DOUBLE, odd, 7, WORLD);
    if (rank == odd) MPI_Recv(field, 1, MPI_DOUBLE, odd - 1, 8, WORLD, MPI_STATUS_IGNORE);  // stuck: wrong_tag
}

// A small message that nobody receives is buffered, but a large one blocks.
void large_send(void) {
    MPI_Send(field, rank == odd ? CELLS : 1, MPI_DOUBLE, (rank + 1) % size, 7, WORLD);  // stuck: large_send
}

void pipe_left_open(void) {
    int ends[2];
    if (pipe(ends)) exit(1);
    if (rank != odd) close(ends[1]);
    read(ends[0], field, sizeof field);  // stuck: pipe_left_open
}

void mutex_not_released(void) {
    static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;
    for (int step = 0; step < 3; step++) {
        pthread_mutex_lock(&table);  // stuck: mutex_not_released
        if (rank == odd && step == 1) continue;
        pthread_mutex_unlock(&table);
    }
}

void never_converges(void) {
    volatile double residual = rank == odd ? 0.0 / 0.0 : 1;
    while (!(residual < 1e-9)) residual /= 2;  // stuck: never_converges
}

void early_finalize(void) {
    if (rank != odd) return;
    MPI_Finalize();  // stuck: early_finalize
    exit(0);
}

void request_never_done(void) {
    MPI_Request halo = MPI_REQUEST_NULL;
    if (rank == odd) MPI_Irecv(field, 8, MPI_DOUBLE, size - 1, 7, WORLD, &halo);
    MPI_Wait(&halo, MPI_STATUS_IGNORE);  // stuck: request_never_done
}

void client_never_comes(void) {
    if (rank != odd) return;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int coupler = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(coupler, (struct sockaddr *)&address, sizeof address) || listen(coupler, 1)) exit(1);
    accept(coupler, NULL, NULL);  // stuck: client_never_comes
}

// Healthy jobs

void one_meshes(void) {
    for (double end = MPI_Wtime() + quiet_s; rank == odd && MPI_Wtime() < end;) relax();
    MPI_Barrier(WORLD);
}

void exchanges_halos(void) {
    double end = MPI_Wtime() + quiet_s;
    for (int goes_on = 1; goes_on;) {
        relax();
        int next = (rank + 1) % size, previous = (rank + size - 1) % size;
        MPI_Sendrecv_replace(field, CELLS, MPI_DOUBLE, next, 7, previous, 7, WORLD, MPI_STATUS_IGNORE);
        goes_on = MPI_Wtime() < end;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, WORLD);
    }
}

// It fails with EINTR if a debugger attaches.
void waits_in_epoll(void) {
    struct epoll_event event;
    if (epoll_wait(epoll_create1(0), &event, 1, quiet_s * 1000)) exit(1);
}

int main(int count, char **arguments) {
    void (*run_case)(void) = dlsym(RTLD_DEFAULT, arguments[1]);
    odd = atoi(arguments[2]);
    quiet_s = atof(getenv("QUIET_S"));
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Barrier(WORLD);
    write(1, "begun\n", 6);
    run_case();
    MPI_Allreduce(MPI_IN_PLACE, field, 8, MPI_DOUBLE, MPI_SUM, WORLD);
    return MPI_Finalize();
}
