/* Where a client sends, what it shows there, and the opening of the socket or file. */
#include "library.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>

/* As in tags.py and settings.py. */
enum { MOST_TAGS = 64, LONGEST_TAG_KEY = 64, LONGEST_TAG_VALUE = 200, LONGEST_TOKEN = 1024 };

typedef struct {
    const char *start;
    size_t size;
} Slice;

static Slice stripped(const char *start, size_t size)
{
    for (; size && (unsigned char)*start <= ' '; size--)
        start++;
    while (size && (unsigned char)start[size - 1] <= ' ')
        size--;
    return (Slice){start, size};
}

static bool parse_path(Address *address, const char *path)
{
    /* Absolute, because a forked child opens its file later, perhaps from another directory. */
    char folder[LONGEST_PATH] = "";
    if (!*path || (*path != '/' && !getcwd(folder, sizeof folder)))
        return false;
    address->kind = TO_FILE;
    return snprintf(address->name, LONGEST_PATH, "%s%s%s", folder, *folder ? "/" : "", path) < LONGEST_PATH;
}

static bool parse_host_and_port(Address *address, Slice text)
{
    const char *host = text.start, *colon = memrchr(host, ':', text.size);
    if (!colon)
        return false;
    size_t size = (size_t)(colon - host), digits = text.size - size - 1;
    bool is_bracketed = size > 2 && *host == '[' && colon[-1] == ']';
    if (!size || size > 255 || !digits || digits > 5 || strspn(colon + 1, "0123456789") < digits)
        return false;
    memcpy(address->name, host + is_bracketed, is_bracketed ? size - 2 : size);
    memcpy(address->port, colon + 1, digits);
    int port = atoi(address->port);
    return port > 0 && port < 1 << 16 && !strpbrk(address->name, is_bracketed ? "/ []" : "/ []:");
}

bool ls_parse_address(Address *address, const char *text)
{
    Slice bare = stripped(text, strlen(text));
    if (!strcmp(text, "armnn")) {
        address->kind = TO_ARMNN;
        return strcpy(address->name, "Arm NN's socket");
    }
    if (!strncmp(bare.start, "tls://", 6))
        ls_warn(NULL, ALWAYS,
                "switched off: the C library has no TLS. Run `layerscope relay --to %.200s`, and send to `armnn`",
                text);
    else if (strncmp(text, "file:", 5) ? parse_host_and_port(address, bare) : parse_path(address, text + 5))
        return true;
    else
        ls_warn(NULL, ALWAYS,
                "switched off: the address '%.200s' is none of HOST:PORT, [IPV6]:PORT, armnn and file:PATH", text);
    return false;
}

static bool is_tag(Slice key, Slice value)
{
    static const char allowed[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-";
    size_t characters = 0;
    for (size_t at = 0; at < value.size; at++)
        characters += (value.start[at] & 0xC0) != 0x80;
    return key.size && key.size <= LONGEST_TAG_KEY && strspn(key.start, allowed) == key.size &&
           !strchr(".-", *key.start) && characters <= LONGEST_TAG_VALUE && value.size <= 4 * LONGEST_TAG_VALUE;
}

static bool parse_tags(Packets *tags, const char *text)
{
    ls_add(tags, "", 1); /* Their count. */
    for (size_t size; *text && !has_failed(tags); text += size + (text[size] == ',')) {
        if (!stripped(text, size = strcspn(text, ",")).size)
            continue;
        const char *equals = memchr(text, '=', size);
        if (!equals || tags->data[0]++ == MOST_TAGS)
            return false;
        Slice key = stripped(text, (size_t)(equals - text)),
              value = stripped(equals + 1, (size_t)(text + size - equals - 1));
        if (!is_tag(key, value))
            return false;
        ls_add_text(tags, key.start, key.size);
        ls_add_text(tags, value.start, value.size);
    }
    return true;
}

/* Not on the sender's thread, where the host's `setenv` could race with it. */
void ls_read_environment(Client *client)
{
    const char *token = getenv("LAYERSCOPE_TOKEN"), *tags = getenv("LAYERSCOPE_TAGS");
    Slice bare = stripped(token, token ? strlen(token) : 0);
    if (bare.size > LONGEST_TOKEN)
        ls_warn(NULL, ALWAYS, "LAYERSCOPE_TOKEN is ignored: it has over %d bytes", LONGEST_TOKEN);
    ls_add_text(&client->credentials, bare.start, bare.size > LONGEST_TOKEN ? 0 : bare.size);
    if (!parse_tags(&client->tags, tags ? tags : "")) {
        ls_warn(NULL, ALWAYS,
                "LAYERSCOPE_TAGS is ignored: it is not up to %d of KEY=VALUE, with %d of A-Za-z0-9_.- in a "
                "key and %d characters in a value",
                MOST_TAGS, LONGEST_TAG_KEY, LONGEST_TAG_VALUE);
        client->tags.size = 0;
        parse_tags(&client->tags, "");
    }
}

void ls_disconnect(Client *client)
{
    pthread_mutex_lock(&ls_lock);
    int fd = client->fd;
    client->fd = -1;
    pthread_mutex_unlock(&ls_lock);
    if (fd >= 0)
        close(fd);
}

/* Notes the descriptor, for a forked child to close. It must not take the place of a closed standard stream. */
static bool adopt(Client *client, int fd)
{
    if (fd >= 0 && fd <= STDERR_FILENO) {
        int low = fd;
        fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(low);
    }
    pthread_mutex_lock(&ls_lock);
    client->fd = fd;
    pthread_mutex_unlock(&ls_lock);
    return fd >= 0;
}

/* These give 0, or else an `errno`. */
static int connect_to(Client *client, const struct sockaddr *peer, socklen_t size)
{
    if (!adopt(client, socket(peer->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)))
        return errno;
    int error = connect(client->fd, peer, size) ? errno : 0;
    for (int64_t limit = now() + 3 * SECOND; error == EINPROGRESS;) {
        if (poll(&(struct pollfd){.fd = client->fd, .events = POLLOUT}, 1, 50) > 0)
            getsockopt(client->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
        else if (now() > limit || (client->deadline && now() > client->deadline))
            error = ETIMEDOUT;
    }
    if (error)
        ls_disconnect(client);
    else
        setsockopt(client->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return error;
}

static int open_file(Client *client, bool with_pid)
{
    char path[4 * LONGEST_PATH], *at = path;
    const char *name = client->address.name, *stem = strrchr(name, '/') + 1, *suffix = strrchr(stem, '.');
    with_pid &= !strstr(name, "{pid}") || !client->is_forked;
    suffix = suffix && suffix > stem ? suffix : strchr(stem, 0);
    do {
        if (name == suffix && with_pid)
            at += sprintf(at, ".%d", getpid());
        for (; !strncmp(name, "{pid}", 5); name += 5)
            at += sprintf(at, "%d", getpid());
    } while ((*at++ = *name++));
    struct stat status;
    if (!adopt(client, open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666)))
        return errno;
    if (fstat(client->fd, &status) || !S_ISREG(status.st_mode))
        return 0;
    int error = flock(client->fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK ? EBUSY : 0;
    if (!error && ftruncate(client->fd, 0))
        error = errno;
    if (error)
        ls_disconnect(client);
    return error;
}

const char *ls_open(Client *client)
{
    const Address *address = &client->address;
    int error = 0;
    if (address->kind == TO_FILE) {
        error = open_file(client, client->is_forked);
        error = error == EBUSY ? open_file(client, true) : error;
    } else if (address->kind == TO_ARMNN) {
        /* The padding is part of the name. */
        struct sockaddr_un peer = {AF_UNIX, "\0gatord_namespace"};
        error = connect_to(client, (struct sockaddr *)&peer, sizeof peer);
    } else {
        struct addrinfo *peers, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
        if ((error = getaddrinfo(address->name, address->port, &hints, &peers)))
            return gai_strerror(error);
        for (struct addrinfo *peer = peers; peer && client->fd < 0; peer = peer->ai_next)
            error = connect_to(client, peer->ai_addr, peer->ai_addrlen);
        freeaddrinfo(peers);
    }
    return error ? strerror(error) : NULL;
}
