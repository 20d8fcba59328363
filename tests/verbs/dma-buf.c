// Preloaded by the tests, since Soft-RoCE cannot register a dma-buf: this registers a memfd's
// pages in its place. The memfd's file position is the first byte of the "dma-buf".
//
// It replaces one call of libibverbs, so tierline itself has no switch for it.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t length,
                                 uint64_t iova, int fd, int access)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    off_t first = lseek(fd, 0, SEEK_CUR);
    struct stat file;
    if (first < 0 || fstat(fd, &file) != 0)
        return NULL;
    // What the kernel refuses of a real one.
    uint64_t size = (uint64_t)(file.st_size - first);
    if (length == 0 || offset > size || length > size - offset || offset % page != iova % page) {
        errno = EINVAL;
        return NULL;
    }
    char *start = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, first);
    if (start == MAP_FAILED)
        return NULL;
    struct ibv_mr *region = ibv_reg_mr_iova2(domain, start + offset, length, iova, access);
    int cause = errno;
    // The registration keeps the pages, as it would keep a dma-buf.
    munmap(start, offset + length);
    errno = cause;
    return region;
}
