package hallpass.testing;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.redisson.Redisson;
import org.redisson.api.RFencedLock;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;

/** A Redisson client that reads one command per input line and prints one response line. */
public final class Peer {
  private final RedissonClient redisson;

  private Peer(RedissonClient redisson) {
    this.redisson = redisson;
  }

  /** Expects {@code single} or {@code cluster}, and a server's URL. */
  public static void main(String[] args) throws IOException {
    Config config = new Config();
    if (args[0].equals("cluster")) {
      config.useClusterServers().addNodeAddress(args[1]);
    } else {
      config.useSingleServer().setAddress(args[1]);
    }
    Peer peer = new Peer(Redisson.create(config));
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      try {
        System.out.println(peer.runCommand(line.split(" ")));
      } catch (RuntimeException e) {
        System.out.println(e.toString().replace('\n', ' '));
      }
    }
    System.exit(0);
  }

  /** The fields are the command, the lock kind, the lock name and the command's arguments. */
  private Object runCommand(String[] fields) {
    RLock lock = getLock(fields[1], fields[2]);
    switch (fields[0]) {
      case "lock":
        return acquire(lock);
      case "try":
        return lock.tryLock();
      case "unlock":
        lock.unlock();
        return true;
      case "force":
        return lock.forceUnlock();
      case "count":
        runWorkers(
            lock, Path.of(fields[3]), Integer.parseInt(fields[4]), Integer.parseInt(fields[5]));
        return true;
      default:
        throw new IllegalArgumentException(fields[0]);
    }
  }

  private RLock getLock(String kind, String name) {
    return switch (kind) {
      case "plain" -> redisson.getLock(name);
      case "fenced" -> redisson.getFencedLock(name);
      case "fair" -> redisson.getFairLock(name);
      case "read" -> redisson.getReadWriteLock(name).readLock();
      case "write" -> redisson.getReadWriteLock(name).writeLock();
      default -> throw new IllegalArgumentException(kind);
    };
  }

  /** Returns the token, or 0 for a lock that has none. */
  private static long acquire(RLock lock) {
    if (lock instanceof RFencedLock fenced) {
      return fenced.lockAndGetToken();
    }
    lock.lock();
    return 0;
  }

  private static void runWorkers(RLock lock, Path file, int threads, int rounds) {
    Runnable worker =
        () -> {
          for (int round = 0; round < rounds; round++) {
            appendToken(file, acquire(lock));
            lock.unlock();
          }
        };
    List<CompletableFuture<Void>> workers = new ArrayList<>();
    for (int thread = 0; thread < threads; thread++) {
      workers.add(CompletableFuture.runAsync(worker, work -> new Thread(work).start()));
    }
    workers.forEach(CompletableFuture::join);
  }

  /** Appends a line by read-modify-write, so that overlapping calls lose an update. */
  private static void appendToken(Path file, long token) {
    try {
      String before = Files.readString(file);
      Thread.sleep(1);
      Files.writeString(file, before + "jvm " + token + "\n");
    } catch (IOException | InterruptedException e) {
      throw new IllegalStateException(e);
    }
  }
}
