package hallpass.bench;

import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;

/** The parameters of one trial, parsed from the line that job.rs writes. */
record Job(String pattern, int tasks, long nanos, long workNanos, boolean blocking, String prefix) {
  private static final int NAMES_PER_REQUEST = 8;
  private static final int ROTATING_NAME_COUNT = 1024;

  static Job parse(String line) {
    String[] fields = line.split(" ");
    return new Job(
        fields[0],
        Integer.parseInt(fields[1]),
        TimeUnit.MILLISECONDS.toNanos(Long.parseLong(fields[2])),
        TimeUnit.MICROSECONDS.toNanos(Long.parseLong(fields[3])),
        Boolean.parseBoolean(fields[4]),
        fields[5]);
  }

  boolean awaitsRelease() {
    return !pattern.equals("Dropped");
  }

  /** The locks that {@code task} acquires in rotation. */
  List<RLock> createLocks(RedissonClient client, int task) {
    return switch (pattern) {
      case "Distinct" -> createTaskLocks(client, task, 1);
      case "Dropped" -> createTaskLocks(client, task, ROTATING_NAME_COUNT);
      case "One" -> List.of(client.getLock(prefix));
      case "Fair" -> List.of(client.getFairLock(prefix));
      case "Readers" -> List.of(client.getReadWriteLock(prefix).readLock());
      case "Several" ->
          List.of(
              client.getMultiLock(
                  createTaskLocks(client, task, NAMES_PER_REQUEST).toArray(RLock[]::new)));
      default -> throw new IllegalArgumentException("unknown pattern " + pattern);
    };
  }

  private List<RLock> createTaskLocks(RedissonClient client, int task, int count) {
    String taskPrefix = prefix + ":" + ProcessHandle.current().pid() + ":" + task + ":";
    return IntStream.range(0, count).mapToObj(index -> client.getLock(taskPrefix + index)).toList();
  }
}
