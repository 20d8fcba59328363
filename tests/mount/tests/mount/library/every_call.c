/* Makes every call of the C API, well and badly, in the current folder of a volume. */
#include <assert.h>
#include <errno.h>
#include <string.h>
#include <tierline.h>

#define OK(call) assert((call) == TIERLINE_OK)
#define FAILS(call, status, words) assert((call) == (status) && strstr(tierline_last_error(), words))

enum { SIZE = 1 << 20 };
static char written[SIZE], received[SIZE + 1];

int main(void) {
    tierline_file *file;
    tierline_transfer transfer;
    uint64_t size;
    for (int i = 0; i < SIZE; i++) written[i] = (char)(i % 251);
    OK(tierline_open("f", TIERLINE_OPEN_CREATE, &file));
    OK(tierline_write(file, 0, written, SIZE, &transfer));
    OK(tierline_sync(file));
    OK(tierline_size(file, &size));
    assert(size == SIZE && transfer.bytes == SIZE);
    OK(tierline_close(file));

    tierline_pending *pending;
    tierline_mapping mapping;
    OK(tierline_open("f", TIERLINE_OPEN_READ, &file));
    OK(tierline_prefetch(file, 0, UINT64_MAX));
    OK(tierline_map(file, &mapping));
    FAILS(tierline_write(file, 0, written, 1, NULL), TIERLINE_IO, "cannot write f");
    assert(tierline_last_errno() == EBADF);
    FAILS(tierline_read(file, 0, NULL, 1, NULL), TIERLINE_INVALID_ARGUMENT, "null");
    FAILS(tierline_size(file, NULL), TIERLINE_INVALID_ARGUMENT, "`size`");
    OK(tierline_read_async(file, 0, received, sizeof received, &pending));
    OK(tierline_close(file));
    while (!tierline_is_done(pending)) continue;
    OK(tierline_wait(pending, &transfer));
    assert(transfer.bytes == SIZE && transfer.route == TIERLINE_ROUTE_SHARED);
    assert(!transfer.slower_because && !memcmp(received, written, SIZE));
    assert(mapping.size == SIZE && !memcmp(mapping.data, written, SIZE));
    tierline_unmap(&mapping);
    tierline_unmap(&mapping);

    tierline_batch *batch;
    const char *paths[] = {"f", "f", "missing", NULL};
    const void *data;
    size_t length;
    OK(tierline_read_batch(paths, 2, &batch));
    OK(tierline_batch_get(batch, 1, &data, &length));
    assert(length == SIZE && !memcmp(data, written, SIZE));
    FAILS(tierline_batch_get(batch, 2, &data, &length), TIERLINE_INVALID_ARGUMENT, "batch of 2");
    tierline_batch_free(batch);
    FAILS(tierline_read_batch(paths, 3, &batch), TIERLINE_NOT_FOUND, "missing");
    FAILS(tierline_read_batch(paths, 4, &batch), TIERLINE_INVALID_ARGUMENT, "null");

    FAILS(tierline_open("missing", TIERLINE_OPEN_UPDATE, &file), TIERLINE_NOT_FOUND, "missing");
    FAILS(tierline_open("f", 9, &file), TIERLINE_INVALID_ARGUMENT, "TIERLINE_OPEN_");
    FAILS(tierline_read(NULL, 0, received, 1, NULL), TIERLINE_INVALID_ARGUMENT, "`file`");
    FAILS(tierline_node_name("f", received, 2), TIERLINE_INVALID_ARGUMENT, "too small");
    OK(tierline_close(NULL));

    _Static_assert(TIERLINE_NOT_FOUND == 2 && TIERLINE_IO == 5 && TIERLINE_INTERNAL == 12, "stable");
    return 0;
}
