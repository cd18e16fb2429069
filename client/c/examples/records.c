/* Writes a file, and reads its records back in one batch.
 *
 *   cc records.c $(pkg-config --cflags --libs sluicefs) -o records
 *   sluicefs dev -- ./records
 */
#include <sluicefs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RECORDS = 16, RECORD_BYTES = 300000, FILE_BYTES = RECORDS * RECORD_BYTES };

static void check(ssize_t result, const char *what) {
    if (result < 0) {
        fprintf(stderr, "can't %s: %s\n", what, sluicefs_last_error());
        exit(1);
    }
}

int main(void) {
    char *written = malloc(FILE_BYTES);
    char *found = malloc(FILE_BYTES); /* or from cudaMalloc */
    for (int i = 0; i < FILE_BYTES; i++) written[i] = (char)(i % 251);

    sluicefs_fs *fs;
    sluicefs_file *file;
    check(sluicefs_connect("default", NULL, &fs), "connect");
    check(sluicefs_open(fs, "records", O_RDWR | O_CREAT | O_TRUNC, 0644, &file), "open");
    check(sluicefs_write(file, written, FILE_BYTES, 0, 0), "write");
    check(sluicefs_sync(file), "sync");

    sluicefs_request requests[RECORDS];
    for (int i = 0; i < RECORDS; i++) {
        requests[i] = (sluicefs_request){
            .opcode = SLUICEFS_READ, .file = file, .base = found, .size = RECORD_BYTES,
            .offset = i * RECORD_BYTES, .buffer_offset = i * RECORD_BYTES,
        };
    }
    sluicefs_batch *batch;
    sluicefs_event events[RECORDS];
    check(sluicefs_buffer_register(found, FILE_BYTES), "register");
    check(sluicefs_batch_create(RECORDS, &batch), "make a batch");
    check(sluicefs_batch_submit(batch, RECORDS, requests), "submit");
    check(sluicefs_batch_wait(batch, RECORDS, RECORDS, events, NULL), "wait");
    for (int i = 0; i < RECORDS; i++) check(events[i].result, "read");
    int differs = memcmp(written, found, FILE_BYTES) != 0;
    puts(differs ? "the records differ" : "read 16 records");

    check(sluicefs_batch_destroy(batch), "end the batch");
    check(sluicefs_buffer_deregister(found), "deregister");
    check(sluicefs_close(file), "close");
    check(sluicefs_unlink(fs, "records"), "unlink");
    check(sluicefs_disconnect(fs), "disconnect");
    free(written);
    free(found);
    return differs;
}
